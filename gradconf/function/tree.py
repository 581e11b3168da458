"""Finding and replacing what is nested in containers, dataclasses and tensor-like objects."""

import copy
import dataclasses
import json
from collections import UserDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Generator, Tensor, nn

PLAIN = frozenset((int, float, bool, complex, str, type(None)))


class Named(dict[str, Any]):
    """A result whose keys are whole paths."""


def find(tree: object, path: str, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every tensor, generator and module, with its path as the user would write it."""
    if isinstance(tree, Tensor | Generator | nn.Module):
        yield path, tree
    elif id(tree) not in parents:
        taken: dict[str, int] = {}  # two keys may print alike, as modules do
        for key, child in _children(tree):
            if type(child) not in PLAIN:
                step = unique(_step(tree, key), taken)
                yield from find(child, path + step, (*parents, id(tree)))


def unique(name: str, taken: dict[str, int]) -> str:
    """With a number from its second use on. Of two tensors with one path, one would be lost."""
    count = taken[name] = taken.get(name, 0) + 1
    return name if count == 1 else f"{name}#{count}"


def tensors_in(tree: object, path: str) -> dict[str, Tensor]:
    if isinstance(tree, Tensor):
        return {path: tree}
    if isinstance(tree, Named):
        return {where: leaf for where, leaf in tree.items() if leaf is not None}
    return {where: leaf for where, leaf in find(tree, path) if isinstance(leaf, Tensor)}


def replace(tree: Any, tensors: Iterator[Tensor], parents: tuple[int, ...] = ()) -> Any:
    """Put `tensors` in the places of those that `find` gives. Containers with one are copied."""
    if isinstance(tree, Tensor):
        return next(tensors)
    if type(tree) in PLAIN or isinstance(tree, nn.Module) or id(tree) in parents:
        return tree
    parents = (*parents, id(tree))
    changes = {
        key: new
        for key, child in _children(tree)
        if (new := replace(child, tensors, parents)) is not child or isinstance(child, Tensor)
    }
    if not changes:
        return tree
    if isinstance(tree, tuple):
        items = [changes.get(position, item) for position, item in enumerate(tree)]
        return getattr(type(tree), "_make", type(tree))(items)
    if _is_tensor_like(tree):  # not `copy`, since it may answer for its tensor's attributes
        rebuilt, changes = object.__new__(type(tree)), dict(_children(tree)) | changes
    else:
        rebuilt = copy.copy(tree)
    for key, new in changes.items():
        if isinstance(tree, list | dict | UserDict):
            rebuilt[key] = new
        else:
            object.__setattr__(rebuilt, key, new)  # also for frozen dataclasses
    return rebuilt


def _children(tree: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(tree, tuple | list):
        return enumerate(tree)
    if isinstance(tree, dict | UserDict):
        return tree.items()
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(each.name, getattr(tree, each.name, None)) for each in dataclasses.fields(tree)]
    if _is_tensor_like(tree):
        state: Any = object.__getstate__(tree)  # a pair, if there are slots
        tables = state if isinstance(state, tuple) else (state,)
        return [item for table in tables if table for item in table.items()]
    return ()


def _is_tensor_like(tree: object) -> bool:
    """Such an object stands for the tensors that it wraps."""
    return hasattr(type(tree), "__torch_function__")


def _step(tree: Any, key: Any) -> str:
    if isinstance(tree, tuple | list):
        names = getattr(tree, "_fields", None) or getattr(tree, "__match_args__", ())
        return f".{names[key]}" if key < len(names) else f"[{key}]"
    if isinstance(tree, dict | UserDict):
        return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"
    return f".{key}"
