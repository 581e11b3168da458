import os
import textwrap

import pytest

import gradconf
from tests.functions import leaf, sine

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True, scope="session")
def _torch_is_loaded():
    """Pytester unloads what a test imports, and torch's modules cannot be imported twice."""
    gradconf.gradcheck(sine, leaf(9), strict=True, raise_exception=False)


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
