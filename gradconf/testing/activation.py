"""Keeping the plugin's hooks around each test out of runs that have no use for them."""

import sys
from functools import cache

import pytest

from gradconf.config.environment import environment
from gradconf.config.project import find_project
from gradconf.errors import ConfigError


class Activation:
    def __init__(self, config: pytest.Config, surveying: bool) -> None:
        self._plugins = config.pluginmanager
        self._surveying = surveying
        self._project_of = cache(lambda file: find_project(file.parent, config.rootpath))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            files = {item.path for item in session.items}
            has_table = any(self._project_of(file).layers for file in files)
        except ConfigError:  # for the tests under that table to report
            has_table = True
        if has_table or environment().tier == "slow" or _has_marker(session.items):
            self._activate()

    def pytest_runtest_logstart(self) -> None:
        if "gradconf.config.stack" in sys.modules:  # every scope and every check loads it
            self._activate()

    def _activate(self) -> None:
        from gradconf.testing.lifecycle import Lifecycle

        self._plugins.register(Lifecycle(self._project_of, self._surveying), "gradconf-lifecycle")
        self._plugins.unregister(self)


def _has_marker(items: list[pytest.Item]) -> bool:
    holders = {
        node for parent in {item.parent for item in items} if parent for node in parent.listchain()
    }
    return any(mark.name == "gradconf" for node in (*holders, *items) for mark in node.own_markers)
