"""Torch's own operators. `OP_DB=all` runs every sample of every one, instead of a seeded few."""

import os
import random

import torch

import gradconf
from tests.functions import leaf, scaled_gradient
from tests.operators import (
    CHECKERS,
    differentiable_ops,
    name_of,
    outcome,
    samples_of,
    torch_gradcheck,
)

EVERYTHING = os.environ.get("OP_DB") == "all"
TORCHS_CHECKS_ONLY = gradconf.disable("mutation", "noncontiguous", "partial_grads", "nonzero_grad")

# Model-labelled, for torch 2.13. Torch's full mode fails these, and the gradient is right.
RIGHT_ALL_THE_SAME = {
    "float": "the identity, but the float32 output drowns a step of 1e-6",
    "cov": "its weights are float32, which drowns a step of 1e-6",
    **dict.fromkeys(
        ["pow", "float_power", "__rpow__", "masked.prod", "linalg.householder_product"],
        "second derivatives of large values: a step of 1e-6 is rounded away, larger ones agree",
    ),
    **dict.fromkeys(["half", "bfloat16", "chalf"], "the identity, in still fewer digits"),
    "cfloat": "the identity, but the complex64 output drowns a step of 1e-6",
}
# Model-labelled, for torch 2.13: every operator that `noncontiguous` rejects.
BY_DEFINITION = "depends on strides by definition"
LAYOUT_MATTERS = {
    "as_strided": BY_DEFINITION,
    "as_strided.partial_views": BY_DEFINITION,
    "as_strided_copy": BY_DEFINITION,
    "view": BY_DEFINITION,
    "view_as": BY_DEFINITION,
    "view_as_complex": BY_DEFINITION,
    "nn.functional.dropout": "masks are dealt in memory order, and the wrapper hides the draw",
    "nn.functional.alpha_dropout": "as dropout",
    "kron": "a fault in torch: it calls view on a transposed input",
    "take_along_dim": "a fault in torch: without dim, it calls view on a transposed input",
    "nn.functional.max_pool3d": "a fault in torch: it refuses an unbatched channels-last input",
    "nn.functional.nll_loss": "a fault in torch: the 2-D backward refuses a transposed input",
}


def chosen_samples(dtype, order=1, **options):
    ops = differentiable_ops(dtype, order)
    if not EVERYTHING:
        ops = random.Random(f"{dtype}{order}").sample(ops, 60)
        ops = [op for op in ops if op.name != "grid_sampler_3d"]  # millions of elements
    for op in ops:
        for sample in samples_of(op, dtype, None if EVERYTHING else 1, **options):
            if EVERYTHING or sum(each.numel() for each in sample.inputs) <= 150:
                yield sample


@gradconf.slow
class TestOperators(gradconf.GradTestCase):
    def assert_verdicts_equal_torchs(self, dtype, order):
        theirs, ours = CHECKERS[order]
        different, compared = [], 0
        for sample in chosen_samples(dtype, order):
            if not sample.suits_full_mode(order):
                continue
            op = sample.op
            if order == 1:
                forward = {"check_forward_ad": op.supports_forward_ad}
                batched = op.check_batched_grad
            else:
                forward = {"check_fwd_over_rev": op.supports_fwgrad_bwgrad}
                batched = op.check_batched_gradgrad
            options = {**forward, "check_batched_grad": batched, "check_grad_dtypes": True}
            with TORCHS_CHECKS_ONLY:
                mine = outcome(ours, sample, **options)
            expected = outcome(theirs, sample, **options)
            compared += 1
            lost = expected == "pass" and mine != "pass"
            gained = expected == "fail" and mine == "pass" and op.name not in RIGHT_ALL_THE_SAME
            if lost or gained:
                different.append((sample.label, expected, mine))
        self.assertEqual(different, [])
        self.assertGreater(compared, 20)

    def test_first_order_real(self):
        self.assert_verdicts_equal_torchs(torch.float64, 1)

    def test_first_order_complex(self):
        self.assert_verdicts_equal_torchs(torch.complex128, 1)

    def test_second_order_real(self):
        self.assert_verdicts_equal_torchs(torch.float64, 2)

    def test_second_order_complex(self):
        self.assert_verdicts_equal_torchs(torch.complex128, 2)

    @gradconf.disable("forward_ad", "batched_grad")
    def test_added_checks_reject_only_what_is_recorded_or_truly_vacuous(self):
        unexplained = []
        for dtype in (torch.float64, torch.complex128):
            for sample in chosen_samples(dtype):
                if not sample.suits_full_mode() or not _passes_plainly(sample):
                    continue
                varies = name_of(sample.op) in LAYOUT_MATTERS
                found = outcome(gradconf.gradcheck, sample, check_noncontiguous=not varies)
                if found != "pass" and not (found == "vacuous" and _passes_with_zero(sample)):
                    unexplained.append((sample.label, found))
        self.assertEqual(unexplained, [])

    @gradconf.settings(strict=False)
    def test_single_precision(self):
        twins = chosen_samples(torch.float32, widened=True)
        found = [
            outcome(gradconf.gradcheck, single)
            for single, double in zip(chosen_samples(torch.float32), twins, strict=True)
            if single.suits_full_mode() and _passes_plainly(double)
        ]
        self.assertNotIn("wrong_gradient", found)
        self.assertGreater(found.count("pass"), 0.9 * len(found))


def _passes_plainly(sample):
    return outcome(gradconf.gradcheck, sample, strict=False) == "pass"


def _passes_with_zero(sample):
    """Torch's full mode, with every gradient zeroed, is the judge of what is vacuous."""
    if any(each.layout != torch.strided for each in sample.inputs):
        return not any(each.numel() for each in sample.inputs[1:])

    def zeroed(*inputs):
        return sample.func(*(scaled_gradient(each, 0) for each in inputs))

    return outcome(torch_gradcheck, sample._replace(func=zeroed)) == "pass"


def test_pivots_that_differ_between_runs_are_no_unwritten_gradient():
    def solve(a, b):
        return torch.linalg.lstsq(a, b, driver="gelsy").solution

    for seed in range(12):
        a, b = (leaf(3, 3, seed=seed + n, dtype=torch.complex128) for n in (0, 20))
        assert gradconf.gradcheck(solve, (a, b), check_uninitialized=True)
