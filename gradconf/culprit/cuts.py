"""Operations that a value passes but its gradient does not, and holding those values still.

Autograd takes such a value for a constant. Once it is one, finite differences agree with autograd.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.culprit.tap import Line, Tap, name_of, users_line
from gradconf.custom.intercept import Apply
from gradconf.function import tree
from gradconf.function.layouts import storage_of
from gradconf.function.space import is_float, is_strided
from gradconf.function.state import same_values

Key = tuple[Line, int]  # the number among the cuts of its line

_IN_PLACE_OPERATORS = {
    f"__{name}__" for name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow")
}
_IN_PLACE_OPERATORS |= {"__setitem__"}
_TO_PYTHON = {"item", "tolist", "numpy", "__float__", "__complex__", "__array__"}


class Cut(NamedTuple):
    name: str
    value: Any  # for a write that autograd does not see, what it added


class Cuts(Tap):
    """The first evaluation records. Later ones note which values move, and hold those of `held`."""

    def __init__(self) -> None:
        super().__init__()
        self.moving: dict[Line, str] = {}
        self.held: Collection[Line] = ()
        self._recorded: dict[Key, Cut] = {}
        self._written: set[Key] = set()  # aliases that are written to, which a copy would not be
        self._evaluations = 0

    def begin(self) -> None:
        self._evaluations += 1
        self._counts: Counter[Line] = Counter()
        self._aliases: dict[int, list[tuple[Key, Tensor]]] = {}  # by storage, which they keep alive

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        run = partial(func, *args, **kwargs)
        writes = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        writes = writes or (name == "__set__" and name_of(func) == ".data")
        if writes and name != "requires_grad_" and args and _is_plain(args[0]):
            return self._write(func, run, args[0], _has_history((args, kwargs)))
        result = run()
        if isinstance(result, Tensor | tuple | list) or name in _TO_PYTHON:
            return self._returned(func, (args, kwargs), result, name in _TO_PYTHON)
        return result

    def applied(self, go_on: Apply, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = go_on(cls, args, kwargs)
        return result if torch.is_grad_enabled() else self._returned(cls, args, result, False)

    def _returned(self, func: Any, given: Any, result: Any, is_python: bool) -> Any:
        found = list(tree.tensors_in(result, "").values())
        lost = [each for each in found if _is_plain(each) and not _has_own_history(each, given)]
        if not (lost or is_python) or not _has_history(given) or not (key := self._next()):
            return result
        sources = [each for each in tree.tensors_in(given, "").values() if _is_plain(each)]
        for each in lost:
            if storage_of(each) in map(storage_of, sources):
                self._aliases.setdefault(storage_of(each), []).append((key, each))
        value = copy.deepcopy(result) if is_python else [each.detach().clone() for each in lost]
        held = self._meet(key, func, value)
        if held is None or key in self._written:
            return result
        if is_python:
            return copy.deepcopy(held)
        copies = {id(each): old.clone() for each, old in zip(lost, held, strict=True)}
        return tree.replace(result, (copies.get(id(each), each) for each in found))

    def _write(self, func: Any, run: Callable[[], Any], target: Tensor, has_history: bool) -> Any:
        aliases = [] if target.requires_grad else self._aliases.get(storage_of(target), [])
        is_unseen = not torch.is_grad_enabled() or name_of(func) == ".data"
        is_hidden = bool(aliases) or (target.requires_grad and is_unseen)
        before = target.detach().clone() if is_hidden else 0
        result = run()
        is_cut = is_hidden or (has_history and not target.requires_grad)
        if is_cut and (key := self._next()):
            self._written.update(alias for alias, _ in aliases)
            if (held := self._meet(key, func, [target.detach() - before])) is not None:
                target.data.copy_(before + held[0])
        return result

    def _next(self) -> Key | None:
        if (line := users_line()) is None:
            return None
        self._counts[line] += 1
        return line, self._counts[line]

    def _meet(self, key: Key, func: Any, value: Any) -> Any:
        """Returns the value to go on with, or `None` for the present one."""
        if self._evaluations == 1:
            under = "" if torch.is_grad_enabled() else " under no_grad"
            self._recorded[key] = Cut(name_of(func) + under, value)
        if (cut := self._recorded.get(key)) is None:
            return None
        if key[0] not in self.moving and key not in self._written and _differ(cut.value, value):
            self.moving[key[0]] = cut.name
        return cut.value if key[0] in self.held else None


def _is_plain(given: object) -> bool:
    return isinstance(given, Tensor) and is_float(given) and is_strided(given)


def _has_history(given: object) -> bool:
    return any(each.requires_grad for each in tree.tensors_in(given, "").values())


def _has_own_history(result: Tensor, given: object) -> bool:
    """Under `no_grad` a view claims to require a gradient, and `torch.tensor` may be told to."""
    if not result.requires_grad or result.grad_fn is not None:
        return result.requires_grad
    return any(result is each for each in tree.tensors_in(given, "").values())


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, list) and first and isinstance(first[0], Tensor):
        return not all(map(same_values, first, second))
    return not same_values(
        *(torch.tensor(each, dtype=torch.complex128, device="cpu") for each in (first, second))
    )
