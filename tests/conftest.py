import os
import textwrap

import pytest

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """The job's tier has been applied by now, and must not reach the runs that tests start."""
    for name in list(os.environ):
        if name.startswith("GRADCONF_"):
            monkeypatch.delenv(name)


@pytest.fixture
def write(pytester):
    """Write a file of the throwaway project that is the working directory."""

    def write(name, text):
        path = pytester.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write
