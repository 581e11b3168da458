"""Scopes on classes."""

import inspect
from typing import Any
from unittest import TestCase

from gradconf.config import stack
from gradconf.config.stack import Frame
from gradconf.scopes.cases import guard
from gradconf.scopes.wrapping import class_scopes, is_fixture, scoped, wrap


def decorate_class(cls: Any, scope: object) -> None:
    first = "_gradconf_class_scopes" not in vars(cls)
    cls._gradconf_class_scopes = (scope, *vars(cls).get("_gradconf_class_scopes", ()))
    if issubclass(cls, TestCase):
        guard(cls)
    elif first:
        _wrap_methods(cls)


def _wrap_methods(cls: type) -> None:
    """Cover calls that no test runner makes."""

    def open_missing(instance: object, args: object, kwargs: object) -> list[Frame]:
        active = {frame.owner for frame in stack.frames_of(stack.running_test())}
        scopes = class_scopes(type(instance) if isinstance(instance, cls) else cls)
        return [scope.open() for scope in scopes if scope not in active]

    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "__func__", member)
        special = name.startswith("__") and name not in ("__init__", "__call__")
        if inspect.isfunction(function) and not special and not is_fixture(function):
            setattr(cls, name, wrap(member, scoped(member, open_missing)))
