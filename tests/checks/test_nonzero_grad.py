import pytest
import torch
from torch import nn

from gradconf import CheckFailed, gradcheck, report
from tests.functions import custom, leaf_of

SPREAD = [0.1, 0.5, 0.9]


def cause_of(func, *inputs):
    with pytest.raises(CheckFailed) as caught:
        gradcheck(func, inputs, strict=True)
    return caught.value.check, caught.value.cause


def test_a_draw_that_selects_nothing():
    def middle(x):
        return x[(x - 0.7).abs() < 0.1].sin()

    assert gradcheck(middle, leaf_of(SPREAD), strict=True)
    assert gradcheck(
        lambda x: y if len(y := middle(x)) else x.new_zeros(1), leaf_of(SPREAD), strict=True
    )
    assert cause_of(lambda x: x[x > 1], leaf_of(SPREAD)) == ("nonzero_grad", "vacuous")


def test_forward_mode_is_tried_even_if_the_draw_selects_nothing():
    def matches(a, b):
        distances = torch.cdist(a[:, None], b[:, None])
        return distances[distances > 9]

    assert cause_of(matches, leaf_of(SPREAD), leaf_of(SPREAD)) == ("forward_ad", "unsupported")


def test_a_network_that_is_dead_by_chance():
    net = nn.Sequential(nn.Linear(3, 1, bias=False), nn.ReLU()).double()
    net[0].weight.data.copy_(torch.tensor([-1.0, -0.9, 0.8]))
    assert gradcheck(net, leaf_of([1.0, 1.1, 1.2]), strict=True)
    assert net[0].weight[0, 0] == -1
    net[0].weight.data[0, 2] = -0.1
    assert cause_of(net, leaf_of([1.0, 1.1, 1.2])) == ("nonzero_grad", "vacuous")


def test_a_constant_is_redrawn_too_but_accuses_nobody():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, mask):
            ctx.factor = mask.prod().sign()  # right for zeros and ones
            return x * mask.prod()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.factor, None

    inputs = leaf_of(SPREAD), torch.tensor([0.0, 1.0], dtype=torch.float64)
    assert gradcheck(lambda x, mask: x * mask.prod(), inputs, check_nonzero_grad=True)
    with pytest.raises(CheckFailed, match="nothing was tested"):
        gradcheck(Product.apply, inputs, check_nonzero_grad=True)


@pytest.mark.parametrize("size", [3, 30_000])
def test_a_steep_function_costs_no_evaluation(size):
    found = report(lambda x: x.sin() / 99, leaf_of([0.5] * size), check_nonzero_grad=True)
    assert found.passed and found["nonzero_grad"].evaluations == 0


def test_a_gradient_that_is_wrong_within_the_tolerance_shows_no_slope():
    with pytest.raises(CheckFailed, match="nothing was tested"):
        flat = custom(lambda x: x * 0.9e-6, lambda x, g: g * 1.8e-6)
        gradcheck(flat, leaf_of([1.0]), atol=1e-6, check_nonzero_grad=True)
