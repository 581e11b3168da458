"""Seeing, and changing, the operations of one evaluation of the user's function."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradconf.custom.identity import is_torchs, shortened
from gradconf.custom.intercept import Apply, intercepting
from gradconf.custom.rebinding import looked_up_late
from gradconf.function.attempts import overriding
from gradconf.function.binding import Binding
from gradconf.oracles.casts import uncompiled

Line = tuple[str, int]


class Tap(TorchFunctionMode):
    """A custom Function counts as one step: what its forward does goes to `inner_operation`."""

    _thread = 0
    _is_inside = False

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def inner_operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def applied(self, go_on: Apply, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return go_on(cls, args, kwargs)

    def begin(self) -> None:
        """Called before each evaluation."""

    def around(self, func: Callable[..., Any]) -> Callable[..., Any]:
        func = looked_up_late(func)

        def tapped(*args: Any, **kwargs: Any) -> Any:
            self._thread = get_ident()
            self.begin()
            with uncompiled(), intercepting(self._intercepted), self:
                return func(*args, **kwargs)

        return tapped

    def on(self, binding: Binding) -> AbstractContextManager[None]:
        return overriding(binding, "func", self.around(binding.func))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_inside:
            return self.inner_operation(func, args, kwargs or {})
        return self.operation(func, args, kwargs or {})

    def _intercepted(
        self, go_on: Apply, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_inside or get_ident() != self._thread:
            return go_on(cls, args, kwargs)
        if cls is CheckpointFunction:  # the same values, and a graph that can be looked into
            return args[0](*args[2:])
        self._is_inside = True
        try:
            return self.applied(go_on, cls, args, kwargs)
        finally:
            self._is_inside = False


_OUTERMOST = Tap().around(print).__code__.co_qualname


def users_line() -> Line | None:
    """The line of the user's that led here. `None` if the function under test is torch's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != _OUTERMOST:
        module = str(frame.f_globals.get("__name__"))
        if not is_torchs(module) and not module.startswith("gradconf."):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def at(line: Line | None) -> str:
    return " at " + shortened(f"{line[0]}:{line[1]}") if line else ""


def name_of(func: Any) -> str:
    """An operation as the user would write it."""
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return f".{func.__self__.__name__}"
    return f"{name.strip('_') if name.startswith('__') else name}()"
