"""Scopes on classes, and the guard that makes a `TestCase` run inside them."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import SkipTest, TestCase, skip

from gradconf.config import stack
from gradconf.config.project import find_project
from gradconf.config.stack import Frame, RunningTest
from gradconf.config.wrapping import is_fixture, scoped, scopes_on, wrap


def class_scopes(cls: type | None) -> list[Any]:
    """The scopes of a class and its bases, lowest first."""
    bases = reversed(cls.__mro__) if cls else ()
    found = [scope for base in bases for scope in vars(base).get("_gradconf_class_scopes", ())]
    # The mixin's strictness lies under every decorator, wherever the mixin is listed.
    return [*getattr(cls, "_gradconf_base_scopes", ()), *found]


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


def guard(cls: type) -> None:
    """Make `run` and `debug` begin and end a test, whatever `setUp` and `tearDown` do."""
    for name in ("run", "debug"):
        if not hasattr(vars(cls).get(name), "_gradconf_guard"):
            setattr(cls, name, _guarded(name, vars(cls).get(name)))


def _guarded(name: str, own: Any) -> Any:
    def method(case: Any, *args: Any, **kwargs: Any) -> Any:
        with running_case(case):
            if own is not None:
                return own(case, *args, **kwargs)
            # Looked up by identity, since torch copies members to the classes that it generates.
            holder: Any = next(c for c in type(case).__mro__[::-1] if vars(c).get(name) is method)
            return getattr(super(holder, case), name)(*args, **kwargs)

    method.__name__ = name
    vars(method)["_gradconf_guard"] = True
    return method


@contextmanager
def running_case(case: TestCase) -> Iterator[None]:
    """Run a test of `case`, unless an outer guard or pytest has begun it."""
    outer = stack.running_test()
    if outer is not None and outer.case is None and outer.case_class is type(case):
        outer.case = case
    if outer is not None and outer.case is case:
        yield
        return
    name = case._testMethodName
    file = Path(getattr(sys.modules.get(type(case).__module__), "__file__", None) or "-").absolute()
    test = RunningTest()
    test.case = case
    test.case_class = type(case)
    test.decorators = scopes_on(getattr(case, name, None))
    test.begin()
    try:
        try:
            project = find_project(file.parent, Path.cwd())
            test.locate(project, file, f"{type(case).__name__}::{name}")
            test.frames += [scope.open() for scope in class_scopes(type(case))]
        except Exception as error:
            with _refusing(case, error):
                yield
        else:
            case.addCleanup(test.finish)
            yield
    finally:
        test.end()


@contextmanager
def _refusing(case: TestCase, error: Exception) -> Iterator[None]:
    """Have unittest report `error` for this test; raised from `run`, it would end the suite."""

    def refuse() -> None:
        raise error

    skipped = isinstance(error, SkipTest)
    name = case._testMethodName if skipped else "setUp"
    setattr(case, name, skip(str(error))(refuse) if skipped else refuse)
    try:
        yield
    finally:
        delattr(case, name)
