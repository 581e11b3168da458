"""One backward pass, by way of `autograd.grad` or of `backward()`."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function


def returned(
    outputs: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    cotangents: tuple[Tensor, ...],
    keep: bool,
    create_graph: bool = False,
    **options: Any,
) -> Sequence[Tensor | None]:
    """`autograd.grad`. Its checks of the arguments cost as much as a small pass, so skip them."""
    __tracebackhide__ = True
    keep = keep or create_graph
    if options or has_torch_function(outputs + targets):
        options |= {"retain_graph": keep, "create_graph": create_graph, "allow_unused": True}
        return torch.autograd.grad(outputs, targets, cotangents, **options)
    return _engine_run_backward(
        outputs, cotangents, keep, create_graph, targets, True, accumulate_grad=False
    )


def accumulated(
    outputs: Sequence[Tensor], targets: Sequence[Tensor], cotangents: Sequence[Tensor]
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
    return any(has_parameters or is_checkpoint(each) for each in functions)


def is_checkpoint(function: type) -> bool:
    """By its name, since the copies in other libraries share no base with torch's."""
    return "checkpoint" in function.__name__.lower()
