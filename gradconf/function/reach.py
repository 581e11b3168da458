"""The modules and tensors that a function holds, found without calling it."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd import Function

# The nearest objects that are looked at. A test's function holds a handful, and the limit keeps
# a closure over a data set from costing anything.
_MOST_OBJECTS = 256
_HOLD_NOTHING = (int, float, str, type(None), ModuleType)


class Held(NamedTuple):
    thing: Any
    name: str = ""  # as the function's source spells it, where that is known
    is_called: bool = False  # known to be run, though perhaps not through `Module.__call__`
    attributes: tuple[str, ...] = ()  # the names that the code which holds it mentions


def held_by(func: object, arguments: Iterable[object]) -> Iterator[Held]:
    """Follow closures, globals, partials and methods, and the attributes that their code names."""
    waiting = deque([Held(func, "func", is_called=True)])
    waiting.extend(Held(each) for each in arguments if not isinstance(each, Tensor | nn.Module))
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        held = waiting.popleft()
        if id(held.thing) not in seen:
            seen.add(id(held.thing))
            if isinstance(held.thing, Tensor | nn.Module):
                yield held
            else:
                inside = islice(_inside(held), _MOST_OBJECTS)
                waiting.extend(e for e in inside if not issubclass(type(e.thing), _HOLD_NOTHING))


def _inside(held: Held) -> Iterator[Held]:
    thing, name, is_called, attributes = held
    if isinstance(thing, FunctionType):
        yield from _variables(thing)
    elif isinstance(thing, MethodType):
        owner, code = thing.__self__, getattr(thing.__func__, "__code__", None)
        yield Held(owner, "", is_called, code.co_names if code else ())
        if not isinstance(owner, type):
            yield Held(thing.__func__)
    elif isinstance(thing, partial):
        yield Held(thing.func, "", is_called)
        yield from map(Held, (*thing.args, *thing.keywords.values()))
    elif isinstance(thing, type):
        if issubclass(thing, Function):
            yield from (Held(thing.forward), Held(thing.backward))
    elif isinstance(thing, tuple | list | dict):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            named = name and isinstance(key, int | str)
            yield Held(item, f"{name}[{key!r}]" if named else "", False, attributes)
    elif type(thing).__dictoffset__:
        fields = object.__getattribute__(thing, "__dict__")
        if callable(thing) and isinstance(call := type(thing).__call__, FunctionType):
            attributes = (*attributes, *call.__code__.co_names)
        for key in attributes:
            if key in fields:
                yield Held(fields[key], name and f"{name}.{key}", False, attributes)
        yield from (Held(each) for each in fields.values() if isinstance(each, Tensor))


def _variables(function: FunctionType) -> Iterator[Held]:
    code, scope = function.__code__, function.__globals__
    names = code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += constant.co_names
    is_called = "forward" in names
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield Held(cell.cell_contents, name, is_called, names)
        except ValueError:  # not assigned yet
            continue
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield Held(default, "", is_called, names)
    if not scope.get("__name__", "").startswith("torch."):
        yield from (Held(scope[name], name, is_called, names) for name in names if name in scope)
