"""The tensors of a call, numbered, such that each one can be varied alone."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradconf.function import tree
from gradconf.function.graph import edge_of, edges_behind
from gradconf.function.layouts import Form, copy_with_strides, overlapping, overlaps_itself
from gradconf.function.space import is_float, is_strided
from gradconf.function.stand_ins import dressed_as
from gradconf.function.state import GradFields, Kept, can_be_kept


class Slots:
    """The user's own tensors are kept wherever possible, since a function may also reach them
    through a closure. `cleanup` undoes whatever is done to them.
    """

    def __init__(self, cleanup: ExitStack, masked: bool) -> None:
        self.masked = masked
        self.paths: list[str] = []
        self.tensors: list[Tensor] = []  # what the function gets
        self.variables: list[int] = []  # the slots that are differentiated
        self.kept: dict[int, Kept] = {}  # for each strided slot
        self.forms: dict[int, Form] = {}  # for each other variable
        self._cleanup = cleanup
        self._given: list[Tensor] = []
        self._ids: set[int] = set()  # of the tensors that were given, and of their stand-ins
        self._grads = GradFields()
        cleanup.callback(self._grads.restore)

    def values(self, slot: int) -> Tensor:
        """What a variable held at the start, as a strided tensor. Never write to it."""
        return self.forms[slot].values if slot in self.forms else self.kept[slot].values

    def _has_changed(self, slot: int) -> bool:
        kept = self.kept.get(slot)
        return kept is not None and (kept.has_changed() or kept.is_displaced())

    def _add_slots(self, given: Sequence[tuple[str, Tensor]]) -> bool:
        """Returns whether the function must be called again, since some tensor was replaced."""
        slots = range(len(self.tensors), len(self.tensors) + len(given))
        self._grads.keep([tensor for _, tensor in given])
        for slot, (path, tensor) in zip(slots, given, strict=True):
            is_variable = tensor.requires_grad and is_float(tensor)
            self.paths.append(path)
            self._given.append(tensor)
            self.tensors.append(self._stand_in(slot, tensor, is_variable))
            self._ids.update((id(tensor), id(self.tensors[slot])))
            if is_variable:
                self.variables.append(slot)
        has_moved = bool(slots) and self._separate_memory(slots)
        kept = {slot: Kept(self.tensors[slot]) for slot in slots if can_be_kept(self.tensors[slot])}
        self.kept |= kept
        self._cleanup.callback(lambda: [each.put_back() for each in kept.values()])
        return has_moved or any(self.tensors[slot] is not self._given[slot] for slot in slots)

    def _stand_in(self, slot: int, tensor: Tensor, is_variable: bool) -> Tensor:
        if is_variable and not is_strided(tensor):
            self.forms[slot] = Form(tensor.detach(), self.masked)
        elif is_variable and not can_be_kept(tensor):
            kind = "on the meta device" if tensor.is_meta else f"in {tensor.dtype}"
            raise ValueError(f"{self.paths[slot]} requires a gradient, but cannot be moved {kind}")
        if tensor.is_inference() or slot in self.forms:
            return dressed_as(tensor, tensor.detach().clone().requires_grad_(tensor.requires_grad))
        if not is_variable or (tensor.is_leaf and id(tensor) not in self._ids):
            return tensor
        return dressed_as(tensor, tensor.detach().requires_grad_())

    def _separate_memory(self, slots: range) -> bool:
        """Move each new variable that shares an element. Constants and earlier slots stay."""
        movable = [slot for slot in self.variables if slot in slots and slot not in self.forms]
        folded = [slot for slot in movable if overlaps_itself(self.tensors[slot])]
        for slot in folded:
            self._move(self.tensors[slot], self.tensors[slot].detach().contiguous())
        if len(self.tensors) == 1:
            return bool(folded)
        last = [self.tensors[slot] for slot in movable]
        ids = set(map(id, last))
        first = [each for each in self.tensors if id(each) not in ids and is_strided(each)]
        shared = [last[n - len(first)] for n in overlapping(first + last) if n >= len(first)]
        for tensor in shared:
            self._move(tensor, copy_with_strides(tensor.detach()))
        return bool(folded or shared)

    def _move(self, tensor: Tensor, memory: Tensor) -> None:
        self._cleanup.callback(setattr, tensor, "data", tensor.data)
        tensor.data = memory

    def _keep_reached_results(self, result: Any) -> bool:
        """Give up the stand-in of a computed input that the function reaches by itself."""
        computed = {
            edge_of(self._given[slot]): slot
            for slot in reversed(self.variables)
            if not self._given[slot].is_leaf and slot not in self.forms
        }
        if not computed:
            return False
        reached = computed.keys() & set(edges_behind(tree.tensors_in(result, "").values()))
        for node, number in reached:
            slot = computed[node, number]
            self._move(self._given[slot], self.kept[slot].memory)
            self.tensors[slot] = self._given[slot]
            # Its gradient must not flow on to the inputs that it was computed from.
            self._cleanup.callback(node.register_prehook(_dropping(number)).remove)
        return bool(reached)


def _dropping(number: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return lambda grads: tuple(
        torch.zeros_like(grad) if position == number and grad is not None else grad
        for position, grad in enumerate(grads)
    )
