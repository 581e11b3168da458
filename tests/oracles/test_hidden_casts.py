"""Telling float32 arithmetic from float64 by the values alone."""

from contextlib import ExitStack

import pytest
import torch

from gradconf.function.binding import Binding
from gradconf.function.subject import Subject
from gradconf.oracles.hidden_casts import rounds_unseen
from tests.functions import custom, decided, leaf, leaf_of, with_entries
from tests.scenarios import outcome


def single(x):
    return x.float().double()


CASES = {
    "float64": (torch.sin, False),
    "a sharp bend": (lambda x: (1000 * x).sin(), False),
    "a value of a hundred slopes": (lambda x: x + 100, False),
    "a value that hides its slope": (lambda x: x + 3e4, None),
    "float32": (single, True),
    "a coarse sum": (lambda x: single(x + 60) - 60, True),
    "a term of 5%": (lambda x: x + 0.05 * single(x), True),
    "a term of 0.1%": (lambda x: x + 0.001 * single(x), False),
    "a third of the elements": (lambda x: torch.cat([single(x[:17]), x[17:]]), True),
    "one element": (lambda x: torch.cat([single(x[:1]), x[1:]]), False),
}


@pytest.mark.parametrize("name", CASES)
def test_rounds_unseen(name):
    func, expected = CASES[name]
    x = torch.linspace(1.01, 2, 50, dtype=torch.float64, requires_grad=True)
    with ExitStack() as undo:
        binding = Binding(func, x, {}, undo, masked=False, parameters=False)
        assert rounds_unseen(Subject(binding)) is expected


def compiled(forward, backward):
    """A kernel that takes and returns float64, and computes in float32 where torch cannot see."""

    def run(rule, *tensors):
        narrow = (torch.from_numpy(e.detach().cpu().numpy().astype("float32")) for e in tensors)
        return rule(*narrow).to(tensors[0])

    return custom(lambda x: run(forward, x), lambda x, g: run(backward, x, g))


def softmax_kernel(share):
    def backward(x, g):
        y = x.softmax(-1)
        return y * (g - share * (y * g).sum(-1, keepdim=True))

    return compiled(lambda x: x.softmax(-1), backward)


@pytest.mark.parametrize("shape", [(3, 100), (64, 1000)])
@pytest.mark.parametrize(("share", "expected"), [(1, "pass"), (0, "wrong_gradient")])
def test_a_float32_kernel_is_decided_with_float64_inputs(shape, share, expected):
    assert outcome(softmax_kernel(share), leaf(*shape), evaluations=300) == expected


def test_a_float32_loss_that_stands_still_at_small_steps_needs_its_gradient():
    func = compiled(lambda x: x.sum() + 5000, lambda x, g: torch.zeros_like(x))
    assert outcome(func, leaf(6)) == "wrong_gradient"


def test_float32_values_that_are_only_handed_on_are_held_to_float64():
    x = leaf(300, dtype=torch.float32).detach().double().requires_grad_()
    flip = custom(lambda x: x.flip(0), lambda x, g: g.flip(0))
    assert decided(flip, x).route == "probes"
    assert outcome(with_entries(flip, {(3, 5): 2e-5}), x) == "wrong_gradient"


def test_quantised_values_are_not_taken_for_rounding():
    x = leaf_of([0.26, 1.51, 2.77, 3.02] * 10)
    floor = custom(lambda x: (x * 32).floor(), lambda x, g: torch.zeros_like(x))
    assert decided(floor, x).route == "probes"


def test_a_lookup_table_and_an_exact_output_beside_a_rounded_one_are_held_to_float64():
    table = leaf(16, dtype=torch.float32).detach().double()
    look_up = custom(lambda x: table[(3 * x).floor().long() % 16], lambda x, g: 0 * g)
    assert decided(look_up, leaf(300)).route == "probes"
    rounded, faulty = compiled(torch.clone, lambda x, g: g), with_entries(torch.sin, {(1, 3): 1e-4})
    assert outcome(lambda x: (faulty(x), rounded(x)), leaf(100)) == "wrong_gradient"
