"""Functions with right and with deliberately wrong derivatives."""

from contextlib import suppress
from unittest import mock

import pytest
import torch

import gradconf
from gradconf.custom.rebinding import looked_up_late
from gradconf.jacobian.comparison import Comparison


def leaf(*shape, seed=0, dtype=torch.float64, device=None):
    """The same values on every device. The default one is that of `pytest --device`."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
    return values.to(device or torch.empty(0).device).requires_grad_()


def leaf_of(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def custom(forward, backward, jvp=None, name="Custom"):
    """A Function of one tensor. `backward` and `jvp` take the input and the incoming vector."""

    def run_forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return forward(x)

    members = {
        "forward": staticmethod(run_forward),
        "backward": staticmethod(lambda ctx, g: backward(ctx.saved_tensors[0], g)),
    }
    if jvp is not None:
        members["jvp"] = staticmethod(lambda ctx, t: jvp(ctx.saved_tensors[0], t))
    return looked_up_late(type(name, (torch.autograd.Function,), members).apply)


def scaled_gradient(x, factor):
    """The identity, with `factor` times its derivative in both modes."""
    return x.detach() + factor * (x - x.detach())


def with_entries(func, entries, *, reverse=True, forward=True):
    """`func` of one tensor, with `{(row, column): error}` added to its flat Jacobian."""
    rows, columns = (torch.tensor(side) for side in zip(*entries, strict=True))

    def scatter(vector, like, source, target, conjugate):
        errors = torch.tensor(list(entries.values()), dtype=vector.dtype, device=vector.device)
        terms = vector.reshape(-1)[source] * (errors.conj() if conjugate else errors)
        flat = vector.new_zeros(like.numel()).index_add(0, target.to(vector.device), terms)
        return flat.view(like.shape)

    def faulty(x):
        y = func(x)
        error = custom(
            lambda x: torch.zeros_like(y),
            lambda x, g: scatter(g, x, rows, columns, True) * reverse,
            lambda x, t: scatter(t, y, columns, rows, False) * forward,
        )
        return y + error(x)

    return faulty


def counting(func):
    def counted(*inputs):
        counted.calls += 1
        return func(*inputs)

    counted.calls = 0
    return counted


def failure_of(func, inputs, checker=None, **options):
    with pytest.raises(gradconf.CheckFailed) as caught:
        (checker or gradconf.gradcheck)(func, inputs, **options)
    assert len(str(caught.value).splitlines()) <= 20
    return caught.value


def decided(func, inputs, **options):
    """The last verdict that finite differences give in a check, whether that passes or fails."""
    verdicts, verify = [], Comparison.verify

    def record(*arguments):
        verdicts.append(verify(*arguments))
        return verdicts[-1]

    with mock.patch.object(Comparison, "verify", record), suppress(gradconf.CheckFailed):
        gradconf.gradcheck(func, inputs, **options)
    return verdicts[-1]


def backward_through(rule):
    """The identity, whose backward and jvp apply `rule` to a copy of the incoming vector."""
    return custom(torch.clone, lambda x, g: rule(g.clone()), lambda x, t: rule(t.clone()))


def only_narrow(func, dtype=torch.float32):
    """`func` without a wider version, as a compiled kernel often is."""

    def narrow(*inputs):
        if any(each.dtype != dtype for each in inputs):
            raise TypeError(f"only {dtype} is implemented")
        return func(*inputs)

    return narrow


sine = custom(torch.sin, lambda x, g: g * x.cos().conj(), lambda x, t: t * x.cos(), "Sine")
sine_without_jvp = custom(torch.sin, lambda x, g: g * x.cos(), name="NoJvp")
wrong_sine = custom(torch.sin, lambda x, g: 2 * g * x.cos(), lambda x, t: t * x.cos(), "WrongSine")
wrong_jvp = custom(torch.sin, lambda x, g: g * x.cos(), lambda x, t: -t * x.cos(), "WrongJvp")
