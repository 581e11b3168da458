"""Everything that some modules hold, at one moment."""

import sys
from collections import deque
from collections.abc import Collection, Iterator
from operator import is_
from types import SimpleNamespace
from typing import Any

from torch import Generator, Tensor, nn

from gradconf.function import tree
from gradconf.function.state import Kept, can_be_kept

_CONTAINERS = (dict, list, set, deque)
# Their objects, such as loggers and locks, are shared with the rest of the program.
_FOREIGN = sys.stdlib_module_names | {"torch", "_pytest", "gradconf"}
_DEEPEST = 6  # containers within one module; a list of caches of lists of tensors takes five


class Contents:
    """The items of one container, by identity."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.keys = list(container) if isinstance(container, dict) else None
        self.items = list(self.current())

    def current(self) -> Collection[Any]:
        found: Collection[Any] = self.container if self.keys is None else self.container.values()
        return found

    def has_changed(self) -> bool:
        now = self.current()
        return (
            len(now) != len(self.items)
            or not all(map(is_, now, self.items))
            or (self.keys is not None and not all(map(is_, self.container, self.keys)))
        )

    def put_back(self) -> None:
        if not self.has_changed():
            return
        self.container.clear()
        if self.keys is not None:
            for key, item in zip(self.keys, self.items, strict=True):
                self.container[key] = item
        elif isinstance(self.container, set):
            self.container.update(self.items)
        else:
            self.container.extend(self.items)


class Snapshot:
    """Attributes, parameters, buffers and hooks. The values of `foreign` tensors are left out."""

    def __init__(self, foreign: Collection[int]) -> None:
        self._foreign = foreign
        self.seen: dict[int, object] = {}
        self.contents: list[Contents] = []
        self.tensors: list[Tensor] = []
        self.kept: list[Kept] = []
        self._empty: list[Any] = []  # most are tables of hooks, so they get a quicker path
        self._generators: list[tuple[Generator, Tensor]] = []
        self._classes: list[tuple[object, type]] = []  # a lazy module's first call changes them
        self._lazy: list[tuple[Tensor, Tensor]] = []

    def add(self, thing: Any, depth: int = 0) -> None:
        if type(thing) in tree.PLAIN or id(thing) in self.seen:
            return
        self.seen[id(thing)] = thing
        if isinstance(thing, Tensor):
            self._add_tensor(thing)
        elif isinstance(thing, Generator):
            self._generators.append((thing, thing.get_state()))
        elif isinstance(thing, nn.Module):
            self._classes.append((thing, type(thing)))
            self.add(vars(thing))
            if not isinstance(thing._parameters, dict):  # a scripted module keeps them in C++
                for each in (*thing.parameters(), *thing.buffers()):
                    self.add(each)
        elif depth < _DEEPEST:
            for item in self._items(thing):
                self.add(item, depth + 1)

    def has_changed(self) -> bool:
        return (
            any(self._empty)
            or any(each.has_changed() for each in self.contents)
            or any(each.has_changed() or each.is_displaced() for each in self.kept)
        )

    def put_back(self, kept: list[Kept]) -> None:
        """Undo every change, but for the values of tensors that are not in `kept`."""
        for container in filter(None, self._empty):
            container.clear()
        for contents in self.contents:
            contents.put_back()
        for each in kept:
            each.put_back()
        for generator, state in self._generators:
            generator.set_state(state)
        for tensor, memory in self._lazy:
            tensor.data = memory
        for thing, kind in self._classes:
            if type(thing) is not kind:
                thing.__class__ = kind

    def cut_histories(self) -> bool:
        """Detach what the latest call replaced, such as a hidden state that calls hand on.

        Its graph leads to the inputs of an earlier call, which finite differences do not move.
        """
        was_cut = False
        for contents in self.contents:
            present = set(map(id, contents.current()))
            for position, item in enumerate(contents.items):
                if id(item) not in present and type(item) not in tree.PLAIN:
                    tensors = tree.tensors_in(item, "").values()
                    if not all(each.is_leaf for each in tensors):
                        contents.items[position] = tree.replace(item, map(Tensor.detach, tensors))
                        was_cut = True
        return was_cut

    def _add_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if nn.parameter.is_lazy(tensor):
            self._classes.append((tensor, type(tensor)))
            self._lazy.append((tensor, tensor.data))
        elif can_be_kept(tensor) and id(tensor) not in self._foreign:
            self.kept.append(Kept(tensor))

    def _items(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, _CONTAINERS) and not thing:
            self._empty.append(thing)
        elif isinstance(thing, _CONTAINERS):
            self.contents.append(contents := Contents(thing))
            yield from contents.items
        elif isinstance(thing, tuple):
            yield from thing
        elif isinstance(thing, SimpleNamespace) or (
            type(thing).__dictoffset__
            and not isinstance(thing, type)
            and type(thing).__module__.partition(".")[0] not in _FOREIGN
        ):
            yield object.__getattribute__(thing, "__dict__")
