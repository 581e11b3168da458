"""What each dtype is allowed without a measurement, and the most that one may excuse."""

import pytest
import torch

from gradconf import gradcheck
from tests.functions import counting, custom, failure_of
from tests.kernels import fused
from tests.test_twins import BF16, narrow

F16, F32, F64 = torch.float16, torch.float32, torch.float64


def verdict(slopes, true, dtype, **options):
    """For a linear function whose backward takes other slopes for the true ones."""
    kernel = fused(lambda x: x * true.to(x.dtype), lambda g, y, x: (g * slopes,))
    x, options = narrow(len(true), dtype=dtype), {"raise_exception": False, **options}
    return gradcheck(kernel, x, reference=lambda x: x * true.to(x.dtype), **options)


@pytest.mark.parametrize(
    ("dtype", "share"), [(BF16, 2**-8), (F16, 2**-11), (F32, 2**-17), (F64, 2**-23)]
)
def test_the_share_of_each_element(dtype, share):
    true = torch.ones(2000, dtype=F64)
    assert verdict(true + 1.5 * share, true, dtype)
    assert not verdict(true + 30 * share, true, dtype)


@pytest.mark.parametrize(
    ("dtype", "share"), [(BF16, 2**-12), (F16, 2**-15), (F32, 2**-20), (F64, 2**-32)]
)
def test_an_element_that_is_far_smaller_than_the_rest(dtype, share):
    true = torch.ones(200, dtype=F64).index_fill_(0, torch.tensor([7]), 0)
    assert verdict(true.clamp(min=share), true, dtype)
    assert not verdict(true.clamp(min=30 * share), true, dtype)


def test_a_long_sum_in_float32_gets_more():
    def spread(x):
        return x.expand(2**18) * 1

    def off_by(share):
        return custom(spread, lambda x, g: g.double().sum(0, True).mul(1 + share).to(x.dtype))

    x = narrow(1, dtype=F32)
    assert gradcheck(off_by(6e-5), x, reference=spread)
    assert failure_of(off_by(2e-3), x, reference=spread).cause == "wrong_gradient"


def cancelling(offset):
    return counting(lambda x, g: (g * x.cos() + offset) - offset)


@pytest.mark.parametrize(("dtype", "offset", "share"), [(F16, 300, 0.15), (F32, 2e5, 0.02)])
def test_rounding_excuses_no_large_share(dtype, offset, share):
    kernel = custom(torch.sin, lambda x, g: g * x.cos() + share * g.flip(0) * 0.7)
    reference = custom(torch.sin, cancelling(offset))
    assert failure_of(kernel, narrow(99, dtype=dtype), reference=reference).cause == "precision"


def test_a_gradient_that_rounding_wipes_out_does_not_pass_by_its_wider_version():
    passes = []

    def backward(x, g):
        passes.append(g.dtype)
        return (g * x.cos() + 600) - 600

    assert failure_of(custom(torch.sin, backward), narrow(99)).cause == "precision"
    assert passes.count(BF16) < 12


def test_a_gradient_far_under_its_own_rounding_counts_as_zero():
    def nearly_still(x, bias):
        return (x + bias).softmax(0) + 2e-6 * bias

    assert gradcheck(nearly_still, (narrow(30, 4), narrow(4)), reference=nearly_still)


def test_a_loss_scale_lifts_what_float16_rounds_to_zero():
    def loss(x):
        return (x.float().sum() * 4e-9 + 1).to(x.dtype)

    assert gradcheck(loss, narrow(9, dtype=F16), reference=loss)


def test_a_gradient_a_little_above_the_references_rounding_is_not_vacuous():
    def faint(x):
        return x.softmax(0).sum() + 6e-12 * x.sum()

    assert gradcheck(faint, narrow(9, dtype=F64), reference=faint, check_nonzero_grad=True)


@pytest.mark.parametrize(
    ("slope", "error", "is_traced"),
    [(0, 1e-12, False), (0, 3e-11, True), (1, 6e-12, False), (1, 1e-10, True)],
)
def test_only_the_last_digits_of_float64_go_untraced(slope, error, is_traced):
    chosen = (torch.arange(20) == 7).double()
    true = 1 + (slope - 1) * chosen
    reference = counting(lambda x: x * true)
    kernel = custom(lambda x: x * true, lambda x, g: g * (true + error * chosen))
    assert gradcheck(kernel, narrow(20, dtype=F64), reference=reference)
    assert (reference.calls > 1) == is_traced
