import gc
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradconf import gradcheck, gradgradcheck, report
from gradconf.function.unwritten import filling
from tests.checks.helpers import alone, function, in_each_dtype, rejected
from tests.functions import failure_of, leaf, sine


def product(backward):
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    return function(forward, backward)


def test_saved_tensors_are_read_once():
    twice = product(lambda ctx, g: (g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]))
    once = product(lambda ctx, g: tuple(g * each for each in ctx.saved_tensors[::-1]))
    inputs = leaf(4), leaf(4, seed=1)
    assert "inside a checkpoint" in str(rejected("saved_tensors", twice, inputs))
    assert failure_of(twice, inputs, gradgradcheck, check_saved_tensors=True)
    assert gradcheck(once, inputs, check_saved_tensors=True)
    assert gradgradcheck(once, inputs, check_saved_tensors=True)


def test_a_tensor_that_is_filled_in_after_it_was_saved():
    noisy = partial(nn.functional.rrelu, training=True)
    with filling():
        x = -torch.ones(3, requires_grad=True)
        gradient = torch.autograd.grad(checkpoint(noisy, x, use_reentrant=False).sum(), x)[0]
    if not gradient.isnan().any():
        pytest.skip("this torch's rrelu works inside a checkpoint")
    assert "inside a checkpoint" in str(rejected("saved_tensors", noisy, leaf(9)))


def exp(wrap, unwrap):
    def forward(ctx, x):
        ctx.kept = wrap(result := x.exp())
        return result

    return function(forward, lambda ctx, g: g * unwrap(ctx.kept), "Exp")


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: y, lambda y: y),
        (lambda y: y[:], lambda y: y),
        (lambda y: SimpleNamespace(items=[y]), lambda kept: kept.items[0]),
        (lambda y: lambda: y, lambda kept: kept()),
    ],
)
def test_an_output_on_ctx_is_a_leak(wrap, unwrap):
    error = rejected("saved_tensors", lambda x: 2 * exp(wrap, unwrap)(x), leaf(4))
    assert "Exp keeps its own output in ctx.kept" in str(error) and gc.isenabled()


def test_a_detached_output_is_no_leak_but_escapes_the_version_check():
    error = rejected("saved_tensors", exp(torch.detach, torch.detach), leaf(4))
    assert "when output is edited in place" in str(error)
    assert gradcheck(exp(torch.clone, torch.detach), leaf(4), check_saved_tensors=True)


def scale(save):
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, save(factor))
        return x.sin() * factor

    def backward(ctx, g):
        x, factor = ctx.saved_tensors
        return g * x.cos() * factor, None

    return function(forward, backward)


@in_each_dtype
@pytest.mark.parametrize("factor", [[0.5, 2.0, 3.0], [1, 2, 3], [True, False, True]])
def test_one_tensor_escapes_beside_one_that_is_saved_well(factor, dtype):
    given = torch.tensor(factor, dtype=dtype if isinstance(factor[0], float) else None)
    inputs = leaf(3, dtype=dtype), given
    error = failure_of(scale(lambda t: t.data), inputs, **alone("saved_tensors"))
    assert error.cause == "wrong_gradient" and "inputs[1] is edited" in str(error)
    assert gradcheck(scale(torch.detach), inputs, **alone("saved_tensors"))
    assert given.tolist() == factor and given._version == inputs[0]._version == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_read_what_its_function_holds(reentrant):
    def func(x, mask):
        return checkpoint(lambda y: (y * mask).sin(), x, use_reentrant=reentrant)

    assert gradcheck(func, (leaf(3), leaf(3, seed=1).detach()), check_saved_tensors=True)


def test_right_functions_that_look_suspicious():
    class Remembering(nn.Module):
        def forward(self, x):
            def forward(ctx, x):
                ctx.module = self
                return x * 2

            self.latest = function(forward, lambda ctx, g: g * 2)(x)
            return self.latest

    def force(x):
        energy = sine(x).square().sum()
        return energy + torch.autograd.grad(energy, x, create_graph=True)[0]

    transformed = torch.func.grad(lambda x: x.sin().sum())
    for func in (Remembering(), force, transformed, partial(nn.functional.dropout, p=0.5)):
        assert gradcheck(func, leaf(5), check_saved_tensors=True)


def test_a_checkpoint_does_not_rerun_a_solver_for_each_of_its_steps():
    def descent(x):
        for _ in range(100):
            x = x - 0.01 * torch.autograd.grad(x.cosh().sum(), x, create_graph=True)[0]
        return x

    row = report(descent, leaf(2), check_saved_tensors=True)["saved_tensors"]
    assert row.outcome == "passed" and row.evaluations < 30


def test_a_forward_that_a_checkpoint_would_enter_twice_is_not_accused():
    depth = []

    def force(x):
        depth.append(0)
        try:
            energy = (len(depth) * x).sin().sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]
        finally:
            depth.pop()

    assert report(force, leaf(2), check_saved_tensors=True).passed
