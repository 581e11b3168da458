import pytest
import torch
from torch import nn

from gradconf import gradcheck, gradgradcheck
from tests.checks.helpers import STRICT, alone, function, in_each_dtype, rejected
from tests.functions import custom, failure_of, leaf, sine


def with_workspace(value=torch.sin, slope=torch.cos):
    shared = {}

    def forward(x):
        shared["slope"] = slope(x)
        return value(x)

    return custom(forward, lambda x, g: g * shared["slope"])


@in_each_dtype
@pytest.mark.parametrize("shape", [(6,), (3, 4)])
def test_a_shared_workspace(dtype, shape):
    error = failure_of(with_workspace(), leaf(*shape, dtype=dtype), **alone("interleaving"))
    assert (error.check, error.cause) == ("interleaving", "wrong_gradient")
    assert gradcheck(sine, leaf(*shape, dtype=dtype), **alone("interleaving"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("size", [1, 6, 3000])
def test_no_other_check_blames_a_workspace(size, dtype):
    x = leaf(size, dtype=dtype)
    assert "shared workspace" in str(rejected("interleaving", with_workspace(), x, **STRICT))
    assert gradcheck(with_workspace(), x, check_retain_graph=False)


def test_a_shared_mask_and_a_shared_random_mask():
    rejected("interleaving", with_workspace(torch.relu, lambda x: x > 0), leaf(9))
    shared = {}

    def drop(x):
        shared["mask"] = torch.rand_like(x) > 0.5
        return x * shared["mask"]

    rejected("interleaving", custom(drop, lambda x, g: g * shared["mask"]), leaf(30))


def test_a_workspace_that_the_version_check_guards_fails_as_under_torch():
    buffer = torch.zeros(4, dtype=torch.float64)

    def forward(ctx, x):
        ctx.save_for_backward(buffer.copy_(x.cos()))
        return x.sin()

    func = function(forward, lambda ctx, g: g * ctx.saved_tensors[0])
    assert failure_of(func, leaf(4), **STRICT).check == "interleaving"
    with pytest.raises(RuntimeError, match="inplace"):
        gradcheck(func, leaf(4))


@pytest.mark.parametrize("inner", [False, True])
def test_a_gradient_in_a_reused_buffer(inner):
    buffer = torch.zeros(6, dtype=torch.float64)
    reuses = custom(torch.sin, lambda x, g: buffer.copy_(g * x.cos()).detach(), name="Reuses")
    func = (lambda x: reuses(x * 2)) if inner else reuses
    error = rejected("interleaving", func, leaf(6), **STRICT)
    assert error.cause == "mutation" and ("Reuses" if inner else "of inputs") in str(error)


def test_an_output_in_a_reused_buffer():
    buffer = torch.zeros(6, dtype=torch.float64)
    func = custom(lambda x: buffer.copy_(x.sin()).detach(), lambda x, g: g * x.cos())
    assert "later call overwrote output" in str(rejected("interleaving", func, leaf(6), **STRICT))


def test_second_order():
    shared_sine = with_workspace(torch.cos, lambda x: -x.sin())
    func = custom(torch.sin, lambda x, g: g * shared_sine(x))
    assert gradgradcheck(func, leaf(5))
    assert failure_of(func, leaf(5), gradgradcheck, **STRICT).check == "interleaving"


def test_a_module_that_files_each_call_apart_passes():
    class Filing(nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = []

        def forward(self, x):
            number = len(self.slopes)
            self.slopes.append(x.detach().cos())
            return custom(torch.sin, lambda x, g: g * self.slopes[number])(x)

    assert gradcheck(Filing(), leaf(5), **alone("interleaving"))


def test_the_second_call_yields_to_a_function_that_refuses_it():
    def of_sorted(x):
        if (x.diff() < 0).any():
            raise ValueError("not sorted")
        return faulty(x)

    faulty, x = with_workspace(), torch.linspace(1, 2, 5, dtype=torch.float64).requires_grad_()
    rejected("interleaving", of_sorted, x)
    faulty = sine
    assert gradcheck(of_sorted, x, check_interleaving=True)


def test_a_missing_backward_is_left_to_backward_ad():
    func, x = lambda x: torch.igamma(x.exp(), x.exp()), leaf(3)
    assert failure_of(func, x, **STRICT).check == "backward_ad"
    assert failure_of(func, x, **alone("interleaving")).cause == "unsupported"


@pytest.mark.parametrize("shape", [(3, 4), (1, 8)])
@pytest.mark.parametrize("statistic", [torch.mean, torch.std, torch.amax, torch.argmax])
def test_a_shared_statistic(shape, statistic):
    def scale(x):
        return statistic(x) + 1

    func = with_workspace(lambda x: x * scale(x), scale)
    assert failure_of(func, leaf(*shape), **alone("interleaving")).check == "interleaving"
