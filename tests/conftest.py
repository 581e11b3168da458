import os
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import gradconf
from tests.functions import leaf, sine
from tests.stand_in import DEVICE, stand_in

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="where the tests make their tensors: a device of torch, or stand-in for an imitation",
    )


@pytest.fixture(autouse=True)
def _on_the_device(pytestconfig):
    device = pytestconfig.getoption("device")
    with ExitStack() as stack:
        if device == "stand-in":
            stack.enter_context(stand_in())
        if device != "cpu":
            stack.enter_context(torch.device(DEVICE if device == "stand-in" else device))
        yield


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


SUITE_HEADER = """
    import pytest, unittest, gradconf
    from gradconf import current, gradcheck, settings, when
    from tests.functions import leaf, sine, sine_without_jvp, wrong_jvp
"""


@pytest.fixture
def suite(pytester, write, monkeypatch):
    """Run pytest on one test file, with a project table."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)

    def run(code, *options, table=None, apart=False):
        if table is not None:
            write("pyproject.toml", f"[tool.gradconf]\n{table}")
        write("test_it.py", SUITE_HEADER + code)
        return (pytester.runpytest_subprocess if apart else pytester.runpytest)(*options)

    return run
