"""Scopes, the ways into a check, and the two commands, each beside its peer."""

import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

import gradconf
from gradconf.cli.audit import audit as run_audit
from tests.benchmarks.timing import command, race, report

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")


def scopes():
    """Entering a scope, reading a value and leaving, 1,000 times."""
    from torch._dynamo import config

    def ours():
        for _ in range(1000):
            with gradconf.settings(fast_mode=True):
                assert gradconf.current().fast_mode

    @gradconf.settings(fast_mode=True)
    def decorated():
        assert gradconf.current().fast_mode

    def theirs():
        for _ in range(1000):
            with config.patch(verbose=True):
                assert config.verbose

    patched = config.patch(verbose=True)(lambda: config.verbose)
    report("1,000 with blocks", *race(ours, theirs), "config.patch")
    calls = (lambda f=f: [f() for _ in range(1000)] for f in (decorated, patched))
    report("1,000 decorated calls", *race(*calls), "config.patch")


def plugin():
    """5,000 tests that never check a gradient, without and with a project table."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(50):
            tests = "".join(f"def test_{n}(): pass\n" for n in range(100))
            Path(folder, f"test_{number}.py").write_text(tests)
        runs = command(*PYTEST, cwd=folder), command(*PYTEST, "-p", "no:gradconf", cwd=folder)
        report("5,000 empty tests", *race(*runs, budget=40), "without the plugin")
        Path(folder, "pyproject.toml").write_text("[tool.gradconf]\nstrict = true")
        report("the same, with a table", *race(*runs, budget=40), "without the plugin")


SUITE = """
import unittest, torch, {module}
class TestIt({base}):
    pass
for n in range(200):
    x = torch.linspace(0, 1, {size}, dtype=torch.double, requires_grad=True)
    test = lambda self, x=x: self.assertTrue({module}.gradcheck(torch.sin, x, {options}))
    setattr(TestIt, f"test_{{n}}", test)
del test
"""


def runners():
    """200 strict tests as whole processes, against torch with forward AD and batching."""
    torchs = {"module": "torch.autograd", "base": "unittest.TestCase"}
    torchs["options"] = "check_forward_ad=True, check_batched_grad=True"
    ours = {"module": "gradconf", "base": "gradconf.GradTestCase", "options": ""}
    ways = {
        "unittest": (sys.executable, "-m", "unittest"),
        "pytest": PYTEST,
        "pytest -n 2": (*PYTEST, "-n", "2"),
    }
    for size in (3, 200):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_ours.py").write_text(SUITE.format(size=size, **ours))
            Path(folder, "test_torch.py").write_text(SUITE.format(size=size, **torchs))
            for name, way in ways.items():
                runs = [
                    command(*way, file, cwd=folder) for file in ("test_ours.py", "test_torch.py")
                ]
                report(f"{name}, {size} elements", *race(*runs, budget=5), "torch")
            adopted = command(*PYTEST, "--gradconf-adopt", "test_torch.py", cwd=folder)
            plain = command(*PYTEST, "test_torch.py", cwd=folder)
            report(f"--gradconf-adopt, {size} elements", *race(adopted, plain, budget=5), "torch")


FAULTY = """
import unittest, torch, gradconf
class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g / 2)
def model(x):
    return Halved.apply(x.sin()).tanh()
class TestIt(unittest.TestCase):
    pass
for n in range({count}):
    x = torch.linspace(0, 1, {size}, dtype=torch.double, requires_grad=True)
    setattr(TestIt, f"test_{{n}}", lambda self, x=x: {body})
"""


def failing_runners():
    """Whole processes: failures with their culprits, and a watch that finds the same fault."""
    bodies = {
        "test_named.py": "gradconf.gradcheck(model, x)",
        "test_bare.py": "self.assertTrue(gradconf.gradcheck(model, x, raise_exception=False))",
        "test_training.py": "model(x).sum().backward()",
    }
    for count, size in ((50, 3), (5, 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            for file, body in bodies.items():
                Path(folder, file).write_text(FAULTY.format(count=count, size=size, body=body))
            run, label = partial(command, cwd=folder), f"{count} tests of {size} elements"
            for name, way in (("unittest", (sys.executable, "-m", "unittest")), ("pytest", PYTEST)):
                runs = run(*way, "test_named.py"), run(*way, "test_bare.py")
                report(f"{name}, {label}", *race(*runs, budget=4), "no culprit")
            runs = (run(*PYTEST, "test_training.py", *more) for more in (["--gradconf-watch"], []))
            report(f"watch, {label}", *race(*runs, budget=4), "no watch")


def audit():
    """10 files of 100,000 tests each, against only parsing them."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{job}.xml") for job in range(10)]
        for job, file in enumerate(files):
            cases = "".join(
                f'<testcase classname="tests.test_{n // 500}" name="test_op[{n}]" time="0.01">'
                + ("" if n % 10 == job else '<skipped type="pytest.skip" message="other job"/>')
                + "</testcase>"
                for n in range(100_000)
            )
            file.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")

        def parse():
            for file in files:
                for _, element in ElementTree.iterparse(file):
                    element.clear()

        report("audit", *race(partial(run_audit, files, None), parse, budget=5), "parsing")
        for count in (1, 10):
            tracemalloc.start()
            run_audit(files[:count], None)
            print(f"{count} file(s): peak {tracemalloc.get_traced_memory()[1] >> 20} MiB")
            tracemalloc.stop()


def lint():
    """GC001 over the installed torch, and over one file, against ruff with only that rule."""
    package, programs = Path(torch.__file__).parent, Path(sys.executable).parent
    ban = 'lint.flake8-tidy-imports.banned-api = {"torch.autograd.gradcheck" = {msg = "no"}}'
    ruff = (
        programs / "ruff",
        "check",
        "--no-cache",
        "--isolated",
        "--select=TID251",
        "--config",
        ban,
    )
    for label, path in (
        ("all of torch", package),
        ("one file", package / "autograd/functional.py"),
    ):
        ours = command(programs / "gradconf", "lint", path)
        theirs = command(*ruff, "--no-respect-gitignore", path)
        report(f"lint, {label}", *race(ours, theirs, budget=4), "ruff")
