"""For the thresholds that tell rounding from a fault between two runs, what depends on them."""

import random

import pytest
import torch

from tests.checks.helpers import alone
from tests.functions import backward_through, counting, custom, failure_of, leaf, only_narrow
from tests.scenarios import around, catches, outcome
from tests.stand_in import DEVICE, stand_in


def _cancelling(size, factor=1):
    """The identity with the rounding of terms of this size, which differs between layouts."""

    def func(x):
        large, own = (size, 1) if x.is_contiguous() else (size - 7, factor)
        return own * (x * (large + 1) - x * large)

    return func


@catches(
    "noise._RUNS up",
    "noise._FARTHEST down",
    "noise._DEGREE up",
    "noise._MARGIN down",
)
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e5), (torch.float16, 50)])
def test_the_rounding_of_terms_that_cancel_is_no_fault_of_a_layout(dtype, size):
    for seed in range(8):
        x = around(1, 0.2, 3, dtype, seed)
        assert outcome(_cancelling(size), x, evaluations=60, **alone("noncontiguous")) == "pass"


@catches("noise._MARGIN up")
def test_the_rounding_of_terms_that_cancel_hides_no_fault_of_a_layout():
    x = around(1, 0.2, 3, torch.float32)
    assert outcome(_cancelling(1e5, 1.5), x, **alone("noncontiguous")) == "wrong_output"


def _unsteady(share):
    """The identity, whose backward is off by up to this share, and by another in each pass."""
    noise = random.Random(0)
    return backward_through(lambda g: g * (1 + share * noise.uniform(-1, 1)))


@catches(
    "repeats._REORDERED up",
    "repeats._REORDERED down",
    "repeats._ROUNDINGS up",
    "repeats._ROUNDINGS down",
)
@pytest.mark.parametrize(
    ("dtype", "share", "is_rounding"),
    [
        (torch.float64, 2e-6, True),
        (torch.float64, 3e-4, False),
        (torch.float16, 1.5e-3, True),
        (torch.float16, 0.1, False),
    ],
)
def test_a_tolerance_is_suggested_only_for_a_spread_of_rounding(dtype, share, is_rounding):
    error = failure_of(_unsteady(share), leaf(30, dtype=dtype))
    assert error.cause == "nondeterministic" and ("would cover it" in str(error)) == is_rounding


@catches("space.LARGEST_ON_THE_HOST down")
def test_a_float32_check_of_a_thousand_elements_seldom_waits_for_the_device():
    with stand_in() as traffic:
        x = leaf(1000, dtype=torch.float32, device=DEVICE)
        assert outcome(only_narrow(torch.sin), x) == "pass"
    assert traffic["synchronisations"] < 50


@catches("undefined_grad._LARGE up")
def test_a_large_function_that_gets_zeros_for_an_undefined_gradient_needs_no_pass_for_it():
    def passes(**options):
        backward = counting(lambda x, g: g * x.cos())
        assert outcome(custom(torch.sin, backward), leaf(50_000), **options) == "pass"
        return backward.calls

    assert passes(check_undefined_grad=True) == passes(check_undefined_grad=False)
