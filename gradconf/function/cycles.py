"""Finding a custom Function's `ctx` that holds its own output, and so can never be freed."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from gradconf.function.graph import Graph, function_of, operator_name
from gradconf.function.subject import Subject
from gradconf.function.tree import PLAIN

_DEEPEST = 4  # references from an attribute; an object's list of tuples of tensors takes four


def held_outputs(results: list[Tensor]) -> Iterator[tuple[Any, str]]:
    """Each custom node, with the name of an attribute that leads to one of its outputs."""
    for node in Graph(results).custom_nodes:
        for name, value in vars(node).items():
            if any(_comes_from(each, node) for each in _tensors_behind(value)):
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


def _tensors_behind(value: object) -> Iterator[Tensor]:
    level, seen = [value], set()
    for _ in range(_DEEPEST + 1):
        following: list[object] = []
        for each in level:
            if type(each) in PLAIN or id(each) in seen or isinstance(each, type | ModuleType):
                continue
            seen.add(id(each))
            if isinstance(each, Tensor):
                yield each
            elif isinstance(each, FunctionType):  # whose globals are not the call's
                following += each.__closure__ or ()
            else:
                following += gc.get_referents(each)
        level = following


def _comes_from(tensor: Tensor, node: Any) -> bool:
    with suppress(RuntimeError):  # a view has no `grad_fn` to ask for once its base is edited
        return any(each is not None and each.grad_fn is node for each in (tensor._base, tensor))
    return False
