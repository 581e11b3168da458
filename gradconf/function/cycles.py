"""Finding a custom Function's `ctx` that holds its own output, and so can never be freed."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from gradconf.function.graph import Graph, function_of, operator_name
from gradconf.function.referents import tensors_behind
from gradconf.function.subject import Subject


def held_outputs(results: list[Tensor]) -> Iterator[tuple[Any, str]]:
    """Each custom node, with the name of an attribute that leads to one of its outputs."""
    for node in Graph(results).custom_nodes:
        for name, value in vars(node).items():
            if any(_comes_from(each, node) for each in tensors_behind(value)):
                yield node, name


def leak(subject: Subject) -> tuple[str, str] | None:
    """The Function and the attribute that keep a graph alive after the call that follows it."""
    was_enabled = gc.isenabled()
    gc.disable()  # training cannot wait for the collector
    try:
        held = [
            (weakref.ref(node), operator_name(function_of(node)), name)
            for node, name in held_outputs(subject.run(subject.binding.tensors))
        ]
        subject.run(subject.binding.tensors)  # a layer may well remember its latest output
        return next(((function, name) for node, function, name in held if node()), None)
    finally:
        if was_enabled:
            gc.enable()


def _comes_from(tensor: Tensor, node: Any) -> bool:
    with suppress(RuntimeError):  # a view has no `grad_fn` to ask for once its base is edited
        return any(each is not None and each.grad_fn is node for each in (tensor._base, tensor))
    return False
