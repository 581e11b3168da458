"""One backward pass, with what training would find in `.grad` afterwards."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor


def accumulated(
    outputs: Sequence[Tensor], targets: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients by way of `backward()`, which is all that a reentrant checkpoint allows."""
    __tracebackhide__ = True
    computed: dict[int, Tensor] = {}
    with ExitStack() as undo:
        for position, target in enumerate(targets):
            if target.is_leaf:
                undo.callback(setattr, target, "grad", target.grad)
                target.grad = None
            else:
                undo.callback(target.register_hook(partial(computed.__setitem__, position)).remove)
        torch.autograd.backward(outputs, cotangents, retain_graph=True)
        return [each.grad if each.is_leaf else computed.get(n) for n, each in enumerate(targets)]


def needs_accumulation(functions: Collection[type], has_parameters: bool) -> bool:
    """Whether some Function may run a backward pass of its own, which ends in `.grad`.

    Torch's checkpoint, and its copies in other libraries, refuse `autograd.grad`. A reversible
    layer allows it, but then the gradients of its parameters are not among the results.
    """
    return any(has_parameters or "checkpoint" in each.__name__.lower() for each in functions)
