"""The modules and tensors that a function holds, found without calling it."""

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
_SOUGHT = (Tensor, nn.Module)
_is_tensor = partial(type.__instancecheck__, Tensor)  # a third of the time of `isinstance`


class Held(NamedTuple):
    thing: Any
    name: str = ""  # as the function's source spells it, where that is known
    is_called: bool = False  # known to be run, though perhaps not through `Module.__call__`
    attributes: tuple[str, ...] = ()  # the names that the code which holds it mentions


_Found = tuple[Any, str, bool, tuple[str, ...]]  # the fields of `Held`, which is slower to make


def held_by(func: object, arguments: Iterable[object]) -> Iterator[Held]:
    """Follow closures, globals, partials and methods, and the attributes that their code names."""
    waiting: list[_Found] = [(func, "func", True, ())]
    waiting += [(each, "", False, ()) for each in arguments if not isinstance(each, _SOUGHT)]
    seen: set[int] = set()
    for found in waiting:  # which grows meanwhile
        kind = type(thing := found[0])
        if issubclass(kind, _HOLD_NOTHING) or id(thing) in seen:
            continue
        if len(seen) == _MOST_OBJECTS:
            return
        seen.add(id(thing))
        if isinstance(thing, _SOUGHT):
            yield Held(*found)
        else:
            waiting += islice(_inside(*found), _MOST_OBJECTS)


def _inside(
    thing: Any, name: str, is_called: bool, attributes: tuple[str, ...]
) -> Iterator[_Found]:
    if isinstance(thing, FunctionType):
        yield from _variables(thing)
    elif isinstance(thing, MethodType):
        owner, code = thing.__self__, getattr(thing.__func__, "__code__", None)
        yield owner, "", is_called, code.co_names if code else ()
        if not isinstance(owner, type):
            yield thing.__func__, "", False, ()
    elif isinstance(thing, partial):
        yield thing.func, "", is_called, ()
        yield from ((each, "", False, ()) for each in (*thing.args, *thing.keywords.values()))
    elif isinstance(thing, type):
        if issubclass(thing, Function):
            yield from ((thing.forward, "", False, ()), (thing.backward, "", False, ()))
    elif isinstance(thing, (tuple, list, dict)):
        for key, item in thing.items() if isinstance(thing, dict) else enumerate(thing):
            named = name and type(item) not in _HOLD_NOTHING and isinstance(key, (int, str))
            yield item, f"{name}[{key!r}]" if named else "", False, attributes
    elif type(thing).__dictoffset__:
        fields = object.__getattribute__(thing, "__dict__")
        if callable(thing) and isinstance(call := type(thing).__call__, FunctionType):
            attributes = (*attributes, *call.__code__.co_names)
        for key in filter(fields.__contains__, attributes):
            yield fields[key], name and f"{name}.{key}", False, attributes
        for each in filter(_is_tensor, fields.values()):
            yield each, "", False, ()


def _variables(function: FunctionType) -> Iterator[_Found]:
    code, scope = function.__code__, function.__globals__
    names = code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names += constant.co_names
    is_called = "forward" in names
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield cell.cell_contents, name, is_called, names
        except ValueError:  # not assigned yet
            continue
    for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield default, "", is_called, names
    if not scope.get("__name__", "").startswith("torch."):
        for name in filter(scope.__contains__, names):
            yield scope[name], name, is_called, names
