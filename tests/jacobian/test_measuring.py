"""Kinks and sensitive inputs, as the measurements of rounding find them."""

import pytest
import torch
import torch.nn.functional as F

from gradconf import gradcheck
from tests.functions import custom, failure_of
from tests.jacobian.test_row_terms import norm, norm_kernel, rounded
from tests.kernels import fused
from tests.test_twins import narrow


def shifted(x, mean):
    return (x.detach() + mean).requires_grad_()


@pytest.mark.parametrize("refused", [None, torch.float64])
def test_a_kink_two_roundings_away_may_be_crossed(refused):
    def bent(x):
        assert x.dtype is not refused
        return ((x.float() - 1).relu() + (3 * x.float()).sin()).to(x.dtype)

    x = narrow(10_000, scale=0.2).detach().index_fill_(0, torch.arange(20), 1 - 2**-7)
    kernel = fused(bent, lambda g, y, x: (g * ((x > 0.99) + 3 * (3 * x).cos()),))
    assert gradcheck(kernel, x.requires_grad_(), reference=bent)


def test_a_small_error_may_come_from_a_rounded_mean():
    def reference(x):
        return norm(x.float()).to(x.dtype)

    assert gradcheck(norm_kernel(stored=rounded), shifted(narrow(8, 64), 40), reference=reference)


def test_kinks_elsewhere_do_not_turn_curvature_into_an_excuse():
    weight = narrow(64, 32, seed=1).detach().float()
    weight -= weight.mean(0)

    def with_kinks(normed):
        return lambda x: normed(x) + 0.005 * (x.float() @ weight).relu().sum(-1, True).to(x.dtype)

    x = shifted(narrow(4, 64), 30)
    assert gradcheck(with_kinks(norm_kernel()), x, reference=with_kinks(norm))
    found = failure_of(with_kinks(norm_kernel(mean=0)), x, reference=with_kinks(norm))
    assert found.cause == "wrong_gradient"


def test_a_fault_at_exactly_one_value_is_no_tie():
    func = custom(lambda x: (3 * x).sin(), lambda x, g: 3 * g * (3 * x).cos() * (x != 1))
    x = narrow(20).detach().index_fill_(0, torch.tensor([7]), 1).requires_grad_()
    assert failure_of(func, x).cause == "wrong_gradient"


def test_one_tie_is_found_among_many_rounded_elements():
    def with_maximum(maximum):
        return lambda x: torch.cat([maximum(x[:3]).view(1), F.silu(x[3:])])

    x = narrow(50_000).detach().index_fill_(0, torch.arange(3), 2).requires_grad_()
    first = with_maximum(lambda x: x.max(0)[0])
    assert failure_of(with_maximum(torch.amax), x, reference=first).cause == "kink"
