"""Beginning and ending a `RunningTest` around each pytest item."""

import os
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from gradconf.config import stack
from gradconf.config.fields import make_layer
from gradconf.config.stack import Frame, RunningTest
from gradconf.errors import ConfigError
from gradconf.policy import properties
from gradconf.policy.conditions import Conditional, is_slow
from gradconf.policy.ledger import Ledger
from gradconf.policy.tiers import skip_reason
from gradconf.scopes.wrapping import class_scopes, scopes_on
from gradconf.testing.pytest.projects import Projects


class Lifecycle:
    def __init__(self, projects: Projects, surveying: bool) -> None:
        self._projects = projects
        self._surveying = surveying
        self._tests: dict[pytest.Item, RunningTest] = {}
        self._fixture_blocks: dict[pytest.FixtureDef[Any], list[Frame]] = {}
        self._request: pytest.FixtureRequest | None = None  # of a fixture of the running test

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        test = self._tests[item] = RunningTest()
        self._request = None
        test.begin()
        try:
            self._describe(test, item)
        except ConfigError as error:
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
        self, fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Generator[None, Any, Any]:
        """A block that a fixture holds open applies to the tests that request the fixture."""
        self._request, before = request, stack.blocks.get()
        try:
            return (yield)
        finally:
            opened = [frame for frame in stack.blocks.get() if frame not in before]
            if opened and stack.running_test():
                stack.blocks.set(before)
                self._fixture_blocks[fixturedef] = stack.share(opened)

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        self._fixture_blocks.pop(fixturedef, None)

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
                # A test that is run again keeps its item, and only the last attempt counts.
                item.user_properties[:] = [
                    each for each in item.user_properties if not properties.is_ours(each[0])
                ]
                if isinstance(test.ledger, Ledger):
                    item.user_properties += test.ledger.as_properties()
                test.end()

    def pytest_unconfigure(self) -> None:
        while self._tests:  # the run was interrupted
            self._tests.popitem()[1].end()

    def _describe(self, test: RunningTest, item: pytest.Item) -> None:
        __tracebackhide__ = True
        test.locate(self._projects.of(item.path), item.path, _name_in_file(item))
        test.surveying = self._surveying
        if isinstance(item, pytest.Function):
            test.case_class = item.cls
            test.decorators = scopes_on(item.obj)
            test.parameters = item.callspec.params if hasattr(item, "callspec") else {}
            test.instruct = partial(_apply_marks, item)
            test.fixture_blocks = partial(self._blocks_for, item)
        slow = is_slow(test, test.parameters)
        if slow is not None and test.tier and (reason := skip_reason(slow, test.tier)):
            item.add_marker(pytest.mark.skip(reason=reason))
            return
        test.frames += [scope.open() for scope in class_scopes(test.case_class)]
        for holder, marker in reversed(list(item.iter_markers_with_node("gradconf"))):
            source = _marker_source(holder, self._projects.of(item.path).root)
            if marker.args:
                raise ConfigError(f"{source}: give settings by keyword, such as fast_mode=True")
            test.frames.append(Frame(None, make_layer(marker.kwargs, source)))
        for scope in test.decorators:
            if isinstance(scope, Conditional) and scope.holds(test.parameters):
                _apply_marks(item, scope)

    def _blocks_for(self, item: pytest.Function) -> list[Frame]:
        """No hook tells of a cached fixture that is requested by name, but any request knows."""
        if not self._fixture_blocks:
            return []
        request: Any = self._request or (item.funcargs or {}).get("request") or item
        names = request.fixturenames
        held = list(self._fixture_blocks.items())
        return [frame for fixture, frames in held if fixture.argname in names for frame in frames]


_REFUSAL = pytest.StashKey[BaseException]()


def _name_in_file(node: Any) -> str:
    """Built from the nodes, since `--dist loadgroup` appends a group to the node id."""
    names = []
    while node is not None and not isinstance(node, pytest.File):
        names.append(node.name)
        node = node.parent
    return "::".join(reversed(names))


def _marker_source(holder: Any, root: Path) -> str:
    """The same for every test under one marker."""
    name = _name_in_file(holder).partition("[")[0]
    file = Path(os.path.relpath(holder.path, root)).as_posix()
    if not name:
        return f"the gradconf marker on {file}"
    return f"the gradconf marker on {file}::{name}, line {(holder.reportinfo()[1] or 0) + 1}"


def _apply_marks(item: pytest.Item, conditional: Conditional) -> None:
    marks = [getattr(pytest.mark, m.name)(*m.args, **m.kwargs) for m in conditional.marks]
    if conditional.skip_reason is not None:
        marks.append(pytest.mark.skip(reason=conditional.skip_reason))
    if conditional.expects_failure:
        marks.append(pytest.mark.xfail(strict=True, reason="expectedFailure"))
    for mark in marks:
        item.add_marker(mark)
