import pytest
import torch
from torch import nn

from gradconf import gradcheck, gradgradcheck
from tests.checks.helpers import alone, function, rejected
from tests.functions import custom, failure_of, leaf
from tests.stand_in import DEVICE, stand_in


def matmul(forward_decorator=lambda f: f, backward_decorator=lambda f: f):
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, x.T @ g

    return function(forward_decorator(forward), backward_decorator(backward))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_backward_that_mixes_dtypes_and_its_repairs(dtype):
    inputs = leaf(2, 4, dtype=dtype), leaf(4, 3, seed=1, dtype=dtype)
    assert "custom_fwd" in str(rejected("autocast", matmul(), inputs))
    for cast in (None, torch.float32):
        forward = torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast)
        repaired = matmul(forward, torch.amp.custom_bwd(device_type="cpu"))
        assert gradcheck(repaired, inputs, check_autocast=True)


def test_a_float64_module_hands_its_weight_to_a_function():
    class Layer(nn.Module):
        def __init__(self, product):
            super().__init__()
            self.product, self.weight = product, nn.Parameter(leaf(4, 3, seed=1))

        def forward(self, x):
            return self.product(x, self.weight)

    decorators = torch.amp.custom_fwd(device_type="cpu"), torch.amp.custom_bwd(device_type="cpu")
    assert gradcheck(Layer(matmul(*decorators)), leaf(2, 4), check_autocast=True)
    assert "raises under autocast" in str(rejected("autocast", Layer(matmul()), leaf(2, 4)))


def test_silent_changes():
    def backward(x, g):  # with a path of its own for half precision
        return (g if g.dtype == x.dtype else 1.5 * g.float()) @ w.T * x.cos()

    w, x = leaf(4, 4, seed=1, dtype=torch.float32).detach(), leaf(3, 4, dtype=torch.float32)
    error = rejected("autocast", custom(lambda x: x.sin() @ w, backward), x)
    assert (error.cause, error.input) == ("wrong_gradient", "inputs")
    doubled = rejected("autocast", lambda x: x * (1 + torch.is_autocast_enabled("cpu")), leaf(3))
    assert doubled.cause == "wrong_output"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_stock_layers_with_kinks_and_cancelling_terms_pass(seed, dtype):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Dropout(), nn.Linear(3, 1)
    model, x = nn.Sequential(*layers).to(dtype), leaf(3, 4, seed=seed, dtype=dtype)
    assert gradcheck(model, x, **alone("autocast"))
    assert model[0].weight.dtype == dtype and model[1].num_batches_tracked == 0


def test_a_function_whose_gradient_cancels_exactly():
    assert gradcheck(torch.corrcoef, leaf(3, 2), check_autocast=True)


def test_it_does_not_apply_to_second_order():
    assert gradgradcheck(matmul(), (leaf(2, 2), leaf(2, 2, seed=1)), check_autocast=True)


def test_a_device_without_autocast():
    with stand_in():
        error = failure_of(torch.sin, leaf(3, device=DEVICE), check_autocast=True)
    assert error.cause == "unsupported" and "lazy does not support autocast" in str(error)
