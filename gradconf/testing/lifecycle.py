"""Beginning and ending a `RunningTest` around each pytest item."""

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from gradconf.config import stack
from gradconf.config.classes import class_scopes
from gradconf.config.environment import environment
from gradconf.config.fields import make_layer
from gradconf.config.project import Project
from gradconf.config.stack import Frame, RunningTest
from gradconf.config.wrapping import scopes_on
from gradconf.errors import ConfigError
from gradconf.policy.conditions import Conditional, is_slow
from gradconf.policy.ledger import Ledger
from gradconf.policy.tiers import skip_reason


class Lifecycle:
    def __init__(self, project_of: Callable[[Path], Project], surveying: bool) -> None:
        self._project_of = project_of
        self._surveying = surveying
        self._tests: dict[pytest.Item, RunningTest] = {}
        self._fixture_blocks: dict[pytest.FixtureDef[Any], list[Frame]] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        test = self._tests[item] = RunningTest()
        test.begin()
        try:
            self._describe(test, item)
        except (ConfigError, pytest.skip.Exception) as error:
            # Raised from a hook of its own, so that other plugins still set themselves up.
            item.stash[_REFUSAL] = error
        return (yield)

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_refusal(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if _REFUSAL in item.stash:
            raise item.stash[_REFUSAL]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: "pytest.FixtureDef[Any]"
    ) -> Generator[None, Any, Any]:
        """A block that a fixture holds open applies to the tests that request the fixture."""
        before = stack.blocks.get()
        try:
            return (yield)
        finally:
            opened = [frame for frame in stack.blocks.get() if frame not in before]
            if opened and (test := stack.running_test()):
                stack.blocks.set(before)
                self._fixture_blocks[fixturedef] = stack.share(opened)
                test.inherited += opened
                fixturedef.addfinalizer(partial(self._fixture_blocks.pop, fixturedef, None))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        yield
        self._tests[item].finish()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            if test := self._tests.pop(item, None):
                if isinstance(test.ledger, Ledger):
                    item.user_properties += test.ledger.as_properties()
                test.end()

    def pytest_unconfigure(self) -> None:
        while self._tests:  # the run was interrupted
            self._tests.popitem()[1].end()

    def _describe(self, test: RunningTest, item: pytest.Item) -> None:
        __tracebackhide__ = True
        test.locate(self._project_of(item.path), item.path, item.nodeid.partition("::")[2])
        test.surveying = self._surveying
        if isinstance(item, pytest.Function):
            test.case_class = item.cls
            test.decorators = scopes_on(item.obj)
            test.parameters = item.callspec.params if hasattr(item, "callspec") else {}
            test.instruct = partial(_apply_marks, item)
            for fixture, frames in self._fixture_blocks.items():
                if fixture.argname in item.fixturenames:
                    test.inherited += frames
        slow = is_slow(test, test.parameters)
        if slow is not None and (reason := skip_reason(slow, environment().tier)):
            raise pytest.skip.Exception(reason, _use_item_location=True)
        test.frames += [scope.open() for scope in class_scopes(test.case_class)]
        for marker in reversed(list(item.iter_markers("gradconf"))):
            source = f"the gradconf marker on {item.nodeid}"
            if marker.args:
                raise ConfigError(f"{source}: give settings by keyword, such as fast_mode=True")
            test.frames.append(Frame(None, make_layer(marker.kwargs, source)))
        for scope in test.decorators:
            if isinstance(scope, Conditional) and scope.holds(test.parameters):
                _apply_marks(item, scope)


_REFUSAL = pytest.StashKey[BaseException]()


def _apply_marks(item: pytest.Item, conditional: Conditional) -> None:
    marks = [getattr(pytest.mark, m.name)(*m.args, **m.kwargs) for m in conditional.marks]
    if conditional.skip_reason is not None:
        marks.append(pytest.mark.skip(reason=conditional.skip_reason))
    if conditional.expects_failure:
        marks.append(pytest.mark.xfail(strict=True, reason="expectedFailure"))
    for mark in marks:
        item.add_marker(mark)
