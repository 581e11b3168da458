"""A refusal is `unsupported`, and every other error stays itself.

These tests also hold the error texts and private names of torch that tell the two apart.
"""

import subprocess

import pytest
import torch

import gradconf
from gradconf import gradcheck
from tests.functions import custom, failure_of, leaf


@torch.library.custom_op("gradconf_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("gradconf_tests::bare", mutates_args=())
def bare(x: torch.Tensor) -> torch.Tensor:
    return x**3


def _asserts(x):
    if not x.is_contiguous():
        exec(compile("assert x.is_contiguous(), 'contiguous only'", "kernel", "exec"))
    return x * 2


def _negation(backward):
    return custom(torch.neg, backward, name="Negate")


REFUSALS = {
    "custom_op": ("forward_ad", lambda x: x + cube(x), "gradconf_tests_cube"),
    "no formula": ("backward_ad", bare, "gradconf_tests_bare"),
    "no jvp": ("forward_ad", _negation(lambda x, g: -g), "Negate"),
    "built-in jvp": ("forward_ad", lambda x: torch.cdist(x, x + 1), "_cdist_forward"),
    "built-in backward": ("backward_ad", lambda x: torch.igamma(x.exp(), x.exp()), "igamma"),
    "numpy": ("batched_grad", _negation(lambda x, g: -torch.tensor(g.numpy())), "Negate"),
    "item": ("batched_grad", _negation(lambda x, g: -g + 0 * g.sum().item()), "Negate"),
    "in place": ("batched_grad", _negation(lambda x, g: torch.zeros_like(x).sub_(g)), "Negate"),
    "pointer": ("batched_grad", _negation(lambda x, g: -g + 0 * bool(g.data_ptr())), "Negate"),
    "view": ("noncontiguous", lambda x: x.view(-1), None),
    "assertion": ("noncontiguous", _asserts, None),
    "setup_context": ("func", _negation(lambda x, g: -g), "Negate"),
    "second order": ("second_order", lambda x: torch.cdist(x, x + 1), "_cdist_backward"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_their_operator(name):
    if torch.__version__ >= (2, 16) and name in ("setup_context", "second order"):
        pytest.skip("the first is refused by compiled code, and the second is supported")
    check, func, operator = REFUSALS[name]
    error = failure_of(func, leaf(3, 2), **{f"check_{check}": True})
    assert (error.check, error.cause, error.operator) == (check, "unsupported", operator)


def _raising(error, check):
    """A function of two inputs that raises only where `check` varies the call."""

    def require(condition):
        if not condition:
            raise error

    def backward(x, g):
        require(not torch._C._functorch.is_legacy_batchedtensor(g))
        return g

    def func(x, y):
        require(check != "noncontiguous" or x.is_contiguous())
        require(check != "partial_grads" or y.requires_grad)
        require(check != "forward_ad" or torch.autograd.forward_ad.unpack_dual(x).tangent is None)
        require(check != "func" or not torch._C._are_functorch_transforms_active())
        return (custom(torch.clone, backward)(x) if check == "batched_grad" else x) * y

    return func


@pytest.mark.parametrize("error", [KeyError("mine"), RuntimeError("mine"), TimeoutError("mine")])
@pytest.mark.parametrize(
    "check", ["noncontiguous", "partial_grads", "forward_ad", "func", "batched_grad"]
)
def test_other_errors_keep_their_type_and_text(check, error):
    with pytest.raises(type(error)) as caught:
        gradcheck(_raising(error, check), (leaf(3), leaf(3)), **{f"check_{check}": True})
    assert caught.value is error


def _allocation_error():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


INTERRUPTIONS = [
    MemoryError(),
    torch.cuda.OutOfMemoryError("no room for a contiguous copy"),
    _allocation_error(),
    RuntimeError("CUDA error: operation not supported"),
    TimeoutError(),
    subprocess.TimeoutExpired("solver", 1),
    type("SolverTimeout", (Exception,), {})(),
    OSError("disk full"),
]


@pytest.mark.parametrize("error", INTERRUPTIONS, ids=lambda error: type(error).__name__)
def test_interruptions_pass_through(error):
    def func(x):
        if not torch.equal(x, leaf(5)):
            raise error
        return x.sin()

    with pytest.raises(type(error)) as caught:
        gradcheck(func, leaf(5), raise_exception=False)
    assert caught.value is error
    with pytest.raises(type(error)) as caught, gradconf.broken("noncontiguous", reason="a layout"):
        gradcheck(_raising(error, "noncontiguous"), (leaf(3), leaf(3)), check_noncontiguous=True)
    assert caught.value is error
