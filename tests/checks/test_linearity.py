import pytest
import torch

from gradconf import gradcheck, gradgradcheck
from tests.checks.helpers import alone, in_each_dtype, rejected
from tests.functions import custom, failure_of, leaf, sine


def through(rule):
    return custom(torch.sin, lambda x, g: rule(g) * x.cos())


@pytest.mark.parametrize(
    "rule",
    [
        lambda g: g.clamp(-10, 10),
        lambda g: g * (100 / g.norm()).clamp(max=1),
        lambda g: g * (g.abs() > 1e-4),
    ],
)
def test_clipping_and_thresholds(rule):
    error = rejected("linearity", through(rule), leaf(20))
    assert error.cause == "wrong_gradient" and "Loss scaling" in str(error)


@in_each_dtype
def test_each_dtype(dtype):
    x = leaf(50, dtype=dtype)
    assert failure_of(through(lambda g: g.clamp(-10, 10)), x, **alone("linearity"))
    for func in (sine, lambda x: x.softmax(0), lambda x: 300 * x.exp(), lambda x: 1e-5 * x):
        assert gradcheck(func, x, **alone("linearity"))


@pytest.mark.parametrize("factor", [1e-3, 1, 1e3])
def test_overflow_and_underflow_of_an_inner_float16_are_no_fault(factor):
    x = leaf(200, dtype=torch.float32)
    assert gradcheck(lambda x: (x * factor).half().sin().float() * 3, x, **alone("linearity"))


@pytest.mark.parametrize("factor", [1e-6, 1e-8, 1e-43])
def test_a_gradient_that_only_scaling_saves_from_underflow_is_no_fault(factor):
    x = leaf(200, dtype=torch.float32)
    for func in (lambda x: x.sin() * factor, lambda x: x.half().sin().float() * factor):
        assert gradcheck(func, x, **alone("linearity"))


def test_clipping_shows_in_a_faint_gradient():
    clips = through(lambda g: g.clamp(-10, 10))
    assert failure_of(lambda x: clips(x * 1e-9), leaf(9), **alone("linearity"))


def test_second_order():
    func = custom(torch.cos, lambda x, g: -g * through(lambda h: h.clamp(-10, 10))(x))
    assert failure_of(func, leaf(4), gradgradcheck, check_linearity=True).check == "linearity"
