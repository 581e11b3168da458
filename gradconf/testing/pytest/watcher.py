"""`--gradconf-watch`: one watch around all tests of a process, and one table for the run."""

from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest

from gradconf.config.project import Project
from gradconf.policy import properties
from gradconf.policy.watched import Watched, merged, table_lines
from gradconf.testing.pytest.junit import add_suite_property


class Watcher:
    """The checks wait until the tests are over, so that they cannot change an outcome."""

    def __init__(self, config: pytest.Config, project: Project) -> None:
        self._config = config
        self._project = project
        self._watching = ExitStack()
        self._own: list[Watched] | None = None
        self._found: list[Watched] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        if self._own is None:  # not before: a conftest may have to run before torch is imported
            from gradconf.watching.watch import watch

            self._own = self._watching.enter_context(watch())
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).pop(properties.WATCH, ())
        self._found += map(Watched.from_json, sent)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.INTERRUPTED:
            self.pytest_unconfigure()
        self._watching.close()
        self._found = merged([*self._found, *(self._own or ())])
        texts = [each.to_json() for each in self._found]
        getattr(self._config, "workeroutput", {})[properties.WATCH] = texts
        # An empty one says that the job watched, so that the audit can call an entry unused.
        for text in texts or [""]:
            add_suite_property(self._config, properties.WATCH, text)

    def pytest_unconfigure(self) -> None:
        """Stop without the checks, if they have not run."""
        self._watching.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("gradconf watch")
        shown = [each.accepting(self._project.watch_allow) for each in self._found]
        for line in table_lines(shown):
            terminalreporter.write_line(line)
