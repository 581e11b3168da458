"""A backward pass that is not linear in grad_output, or a jvp that is not in its tangent."""

import pytest
import torch

from gradconf import gradcheck
from tests.functions import backward_through, failure_of, leaf


def _drops_a_row_if(is_sparse):
    def rule(g):
        if ((g != 0).double().mean() < 0.5) == is_sparse:
            g[-1] = 0
        return g

    return rule


def _is_last(g):
    return (torch.arange(g.numel()) == g.numel() - 1).view(g.shape).to(g)


RULES = {
    "abs": torch.abs,
    "no negatives": torch.relu,
    "skips rows that start with zero": lambda g: g * (g[:, :1] != 0),
    "sparse path": _drops_a_row_if(True),
    "dense path": _drops_a_row_if(False),
    "very sparse path": lambda g: g * (1 - _is_last(g) * ((g != 0).double().mean() < 0.1)),
    "shortcut that forgets abs": lambda g: g * (g.max() > 0),
    "clips the norm": lambda g: g / g.norm().clamp(min=1),
}


@pytest.mark.parametrize("options", [{}, {"check_backward_ad": False}, {"fast_mode": True}])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("shape", "scale"), [((8, 4), 1), ((160, 160), 1), ((8, 4), 1e-8)])
@pytest.mark.parametrize("rule", RULES)
def test_it_is_a_wrong_gradient(rule, shape, scale, dtype, options):
    spoil = backward_through(RULES[rule])

    def func(x):  # the rule sees the very vector that the check gives
        return scale * spoil(x).sin() if "check_backward_ad" in options else spoil(scale * x.sin())

    error = failure_of(func, leaf(*shape, dtype=dtype), **options)
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("rule", [torch.abs, lambda g: -g.abs(), lambda g: g * (g != 1)])
def test_a_loss_sees_both_signs_and_a_one(rule, size):
    error = failure_of(lambda x: backward_through(rule)(x.sin().sum()), leaf(size))
    assert error.cause == "wrong_gradient"


def test_the_message_says_what_differs():
    error = failure_of(backward_through(RULES["sparse path"]), leaf(20, 20))
    assert "is not linear in grad_output" in str(error) and error.input_index[0] == 19


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_rounding_is_no_nonlinearity(dtype):
    assert gradcheck(backward_through(lambda g: (g + 30) - 30), leaf(50, dtype=dtype))
    assert gradcheck(backward_through(lambda g: g.round(decimals=6)), leaf(50, dtype=dtype))
