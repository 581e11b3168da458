"""`settings`, `enable` and `disable`: context managers that are also decorators."""

from typing import Any, TypeVar, cast

from gradconf.config import stack
from gradconf.config.caller import caller
from gradconf.config.fields import CHECKS, Layer, check_names, make_layer
from gradconf.config.stack import Frame
from gradconf.scopes.classes import decorate_class
from gradconf.scopes.wrapping import scoped, wrap

Target = TypeVar("Target")


class Scope:
    """Holds no state of its own, so one scope can be re-entered and shared between threads."""

    def __init__(self, layer: Layer | None = None) -> None:
        self.layer = layer

    def open(self) -> Frame:
        return Frame(self, self.layer)

    def __enter__(self) -> None:
        stack.push(self.open())

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        __tracebackhide__ = True
        frame = stack.pop(self)
        if frame is not None and error_type is None:
            frame.finish()

    def __call__(self, target: Target) -> Target:
        if isinstance(target, type):
            decorate_class(target, self)
            return target
        return cast(Target, wrap(target, scoped(target, lambda *call: [self.open()]), self))


def settings(**changes: Any) -> Scope:
    """Change settings in a `with` block, or in a decorated function or class."""
    return Scope(make_layer(changes, caller("settings")))


def enable(*checks: str) -> Scope:
    """Turn checks on by name."""
    return _switch(checks, True, caller("enable"))


def disable(*checks: str) -> Scope:
    """Turn off, by name, checks that do not apply."""
    return _switch(checks, False, caller("disable"))


def _switch(checks: tuple[str, ...], on: bool, source: str) -> Scope:
    return Scope(Layer({CHECKS[name]: on for name in check_names(checks, source)}, source))
