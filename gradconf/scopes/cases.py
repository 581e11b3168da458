"""The guard that makes a `unittest.TestCase` run as a test, inside the scopes of its class."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import SkipTest, TestCase, skip

from gradconf.config import stack
from gradconf.config.project import find_project
from gradconf.config.stack import RunningTest
from gradconf.scopes.wrapping import class_scopes, scopes_on


def guard(cls: type) -> None:
    """Make `run` and `debug` begin and end a test, whatever `setUp` and `tearDown` do."""
    for name in ("run", "debug"):
        if not hasattr(vars(cls).get(name), "_gradconf_guard"):
            setattr(cls, name, guarded(name, vars(cls).get(name)))


def guarded(name: str, own: Any) -> Any:
    """The method `name`, which calls `own`, or else what the class inherits, inside a test."""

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
