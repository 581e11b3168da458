"""What a custom Function is called, and where its backward is written."""

import inspect
import linecache
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.autograd import Function


class Identity(NamedTuple):
    name: str
    place: str
    operator: Any = None  # of a `custom_op`, for which torch generates a Function

    @property
    def label(self) -> str:
        return f"the backward of {self.name} at {shortened(self.place)}"


def identify(cls: Any) -> Identity | None:
    """`None` for the Functions that are part of torch, or of a check."""
    if not issubclass(cls, Function) or cls.__module__.startswith("gradconf."):
        return None
    # Not by the module of the class: one that `type()` makes counts as torch's.
    backward = cls.vjp if _is_stub(cls.backward) else cls.backward
    written = inspect.unwrap(cls.forward if _is_stub(backward) else backward)
    if not is_torchs(getattr(written, "__module__", None)):
        return Identity(cls.__name__, place_of(written))
    held = _closure(cls.forward)
    if "orig_forward" in held:  # an operator with lists of tensors
        held = _closure(held["orig_forward"])
    if "op" in held and (backward := getattr(held.get("info"), "_backward_fn", None)):
        return Identity(held["op"].name(), place_of(backward), held["op"])
    return None


def is_torchs(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"


def place_of(function: Any) -> str:
    """As `file:line`, behind any decorators."""
    function = inspect.unwrap(function)
    while isinstance(function, partial):
        function = inspect.unwrap(function.func)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return "native code"
    first = code.co_firstlineno  # which is that of its first decorator
    body = min((n for _, _, n in code.co_lines() if n and n > first), default=first)
    texts = {n: linecache.getline(code.co_filename, n) for n in range(first, body + 1)}
    line = next((n for n, text in texts.items() if f"def {code.co_name}(" in text), first)
    return f"{code.co_filename}:{line}"


def shortened(place: str) -> str:
    """Relative to the working directory, if it lies in it."""
    with suppress(ValueError, OSError):
        return str(Path(place).relative_to(Path.cwd()))
    return place


def _is_stub(backward: Any) -> bool:
    return backward is Function.backward or backward is Function.vjp


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
