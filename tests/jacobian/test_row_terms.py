"""Faults in a sum over a row, which are smaller than three roundings of any element."""

import pytest
import torch
import torch.nn.functional as F

from gradconf import gradcheck
from gradconf.jacobian.row_terms import RowTerms
from tests.functions import failure_of, leaf
from tests.kernels import fused
from tests.test_twins import BF16, narrow


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def norm_kernel(along=None, mean=None, stored=torch.clone):
    def backward(g, y, x):
        inverse = stored((x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt())
        normal = (x - stored(x.mean(-1, True))) * inverse
        sums = g[..., :mean].sum(-1, True) + normal * (g * normal)[..., :along].sum(-1, True)
        return (stored(g - stored(sums / x.shape[-1])) * inverse,)

    return fused(norm, backward)


def rounded(tensor):
    return tensor.to(BF16).to(tensor.dtype)


@pytest.mark.parametrize(("fault", "hint"), [("along", "a multiple of"), ("mean", "a constant")])
def test_a_few_terms_that_a_long_sum_lacks(fault, hint):
    found = failure_of(norm_kernel(**{fault: 992}), narrow(2, 20, 1000), reference=norm)
    assert found.cause == "wrong_gradient" and f"of 40 rows it is {hint}" in str(found)


def test_a_term_that_rounding_swallows_is_no_fault():
    assert gradcheck(norm_kernel(stored=rounded), narrow(60, 1000), reference=norm)


def test_a_rounded_sum_may_be_most_of_a_row():
    def scaled(x):
        return x * x.mean(-1, True)

    def backward(g, y, x):
        return (g * x.mean(-1, True) + rounded(rounded((g * x).mean(-1, True) * 3) / 3),)

    assert gradcheck(fused(scaled, backward), narrow(60, 100), reference=scaled)


def test_terms_that_cancel_leave_errors_with_a_direction():
    def attention(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    def backward(g, y, q, k, v):
        p = (q @ k.mT / 8).softmax(-1)
        ds = p * (g @ v.mT - (g * y).sum(-1, True)) / 8
        return ds @ k, ds.mT @ q, p.mT @ g

    inputs = [(narrow(130, 64, seed=n) + 1).detach().requires_grad_() for n in range(3)]
    assert gradcheck(fused(attention, backward), inputs, reference=attention)


@pytest.mark.parametrize(
    ("scatter", "shift", "is_found"),
    [(2.5, 0, False), (0.4, 0.7, False), (0.4, 1.5, True)],
    ids=["chance", "a term under half a step", "a fault"],
)
def test_how_many_roundings_a_row_may_share(scatter, shift, is_found):
    x, noise = (leaf(500, 50, seed=seed).detach() for seed in (0, 1))
    one_rounding = x.new_ones(500) * 50**0.5
    found = RowTerms(lambda: {"x": x}, 3).find(scatter * noise + shift, one_rounding, None)
    assert (found is not None) == is_found
