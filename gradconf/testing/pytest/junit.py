"""Properties of a whole run in its JUnit XML."""

import pytest


def add_suite_property(config: pytest.Config, name: str, value: str) -> None:
    """The fixture `record_testsuite_property` does this, but is not there after the tests."""
    for plugin in config.pluginmanager.get_plugins():
        if hasattr(type(plugin), "add_global_property"):
            plugin.add_global_property(name, value)
