import re
import textwrap

import pytest

from gradconf.cli import lint as lint_module
from gradconf.cli.lint import lint
from gradconf.cli.main import main
from gradconf.config.fields import TOLERANCES

USE = "import torch\ntorch.autograd.gradcheck(f, x)\n"

# A line that must be reported ends in its code.
SOURCES = [
    "import torch\ntorch.autograd.gradgradcheck(f, x)  # GC001",
    "import torch as t\nt.autograd.gradcheck.gradcheck(f, x)  # GC001",
    "import torch.autograd as ag\nassert ag.gradcheck(f, x)  # GC001",
    "from torch import autograd\nrun(autograd.gradcheck)  # GC001",
    "from torch.autograd import gradcheck as check\ncheck(f, x)  # GC001",
    "from torch.autograd import gradcheck  # GC001",
    "from torch.autograd import *\ngradcheck(f, x)  # GC001",
    "from torch.testing._internal.common_utils import gradcheck\ngradcheck(f)  # GC001",
    "import torch\nag = torch.autograd\nother, n = ag, 1\nother.gradcheck(f)  # GC001",
    "import torch\ngetattr(torch.autograd, 'gradcheck')(f, x)  # GC001",
    "import torch\nprint(f'{torch.autograd.gradcheck(f, x)}')  # GC001",
    "def test():\n    gradcheck(f)  # GC001\nfrom torch.autograd import gradcheck",
    "import torch\ntext = '# noqa'; torch.autograd.gradcheck(f)  # GC001",
    "import torch\ntorch.autograd.gradcheck(f)  # noqa: E501  # GC001",
    """
    from functools import partial
    import torch
    check = partial(torch.autograd.gradcheck, fast_mode=True)  # GC001
    check(f, x)  # GC001
    """,
    """
    try:
        from torch.autograd import gradcheck
    except ImportError:
        gradcheck = None
    gradcheck(f)  # GC001
    """,
    "from torch.autograd.gradcheck import GradcheckError\nraise GradcheckError",
    "import torch\ntorch.autograd.gradcheck.GradcheckError  # torch.autograd.gradcheck(f)",
    "class A:\n    def gradcheck(self): pass\n    def test(self): self.gradcheck()",
    "from gradconf import gradcheck\ngradcheck(f, x, atol=1, check_func=True)",
    "from torch.autograd import *\ndef test(gradcheck): gradcheck(f)",
    "from torch.autograd import *\nfrom gradconf import gradcheck\ngradcheck(f)",
    "import torch\ntorch.autograd.gradcheck(f)  # NOQA:E501, gc001",
    "import pytest\ntorch = pytest.importorskip('torch')\ntorch.autograd.gradcheck(f)  # GC001",
    """
    from pytest import importorskip
    def test():
        ag = importorskip("torch.autograd", minversion="2")
        ag.gradcheck(f)  # GC001
    """,
    "import importlib\nimportlib.import_module('torch').autograd.gradcheck(f)  # GC001",
    "import pytest\ntorch = pytest.importorskip('other')\ntorch.autograd.gradcheck(f)",
    "import pytest\ng = pytest.importorskip('gradconf')\ng.settings(fast=True)  # GC003",
    "import gradconf\ngradconf.gradcheck(f, x, kwargs={'a': 1}, reference=g)",
    "import gradconf\ngradconf.gradgradcheck(f, x, kwargs={'a': 1}, reference=g)",
    "import gradconf\ngradconf.settings(reference=g)  # GC003",
    "from gradconf import report\nreport(f, x, kwargs={}, reference=g, strict=True)",
    "from gradconf import *\ndef test():\n    report(f, x, strikt=True)  # GC003",
    "import gradconf\ngradconf.disable('func', 'forward')  # GC003",
    "from gradconf import broken\nbroken('jvp', reason='r')  # GC003",
    "import gradconf as g\ng.settings(fast=True, **more)  # GC003",
    "import pytest\n@pytest.mark.gradconf(strikt=True)  # GC003\ndef test(): pass",
]


def assert_reports_marked_lines(file):
    lines = enumerate(file.read_text().splitlines(), 1)
    expected = [(n, found[1]) for n, line in lines if (found := re.search(r"# (GC\d+)$", line))]
    assert [(each.line, each.code) for each in lint([file])] == expected


@pytest.mark.parametrize("parse_all", [200, 0])
@pytest.mark.parametrize("source", SOURCES)
def test_uses_and_names(write, monkeypatch, source, parse_all):
    monkeypatch.setattr(lint_module, "_PARSE_ALL", parse_all)
    assert_reports_marked_lines(write("test_it.py", source))


def test_tolerances_under_the_policy(write):
    write("pyproject.toml", '[tool.gradconf]\napprovals = "a.toml"')
    entry = '[[approval]]\ntest = "{}"\natol = 1e-3\nreason = "r"\napproved_by = "m"\n'
    tests = ("test_it.py::test_svd[big]", "test_it.py::TestOpsCPU::test_qr_cpu")
    write("a.toml", 'approvers = ["m"]\n' + "".join(map(entry.format, tests)))
    source = """
    import functools, numpy as np, torch, gradconf
    def test_svd():
        gradconf.gradcheck(f, x, atol=1e-3)
        torch.allclose(a, b, atol=1e-3)
        gradconf.gradcheck(f, x, atol=1e-2)  # GC002
    class TestOps:
        def test_qr(self): gradconf.gradcheck(f, x, atol=1e-3)
    @gradconf.settings(eps=1e-7)  # GC002
    def test_other():
        gradconf.gradcheck(f, x, atol=1e-5, rtol=0, eps=1e-6)
        gradconf.gradcheck(f, x, atol=1e-3)  # noqa: GC002  # GC002
        functools.partial(gradconf.gradgradcheck, nondet_tol=1e-9)  # GC002
        gradconf.report(f, x, rtol=0.1)  # GC002
        gradconf.gradcheck(f, x, kwargs=dict(eps=0.1))
        torch.allclose(a, b, 1e-4)  # GC002
        torch.allclose(a, b, rtol=1e-5, atol=1e-8)
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4)  # GC002
        np.testing.assert_allclose(a, b, atol=1e-12)  # GC002
    """
    assert_reports_marked_lines(write("test_it.py", source))
    write(
        "pyproject.toml", '[tool.gradconf]\napprovals = "a.toml"\nlint_comparisons = ["my.close"]'
    )
    own = "import my, torch\nmy.close(a, atol=1)  # GC002\ntorch.allclose(a, b, atol=1)"
    assert_reports_marked_lines(write("test_own.py", own))


@pytest.mark.parametrize("name", TOLERANCES)
def test_every_tolerance_is_under_the_policy(write, name):
    write("pyproject.toml", '[tool.gradconf]\napprovals = "a.toml"')
    write("a.toml", 'approvers = ["m"]')
    source = f"import gradconf\ngradconf.report(f, x, {name}=1e6)  # GC002"
    assert_reports_marked_lines(write("test_it.py", source))


def test_under_adoption_torchs_names_are_gradconfs(write):
    write("pyproject.toml", '[tool.gradconf]\nadopt = true\napprovals = "a.toml"')
    entry = '[[approval]]\ntest = "*::test_svd"\natol = 0.1\nreason = "r"\napproved_by = "m"'
    write("a.toml", f'approvers = ["m"]\n{entry}')
    source = """
    import torch
    from torch.autograd import gradcheck, gradgradcheck
    from torch.testing._internal import common_utils
    def test_svd(): gradcheck(f, x, atol=0.1)
    def test_other():
        gradcheck(f, x, check_noncontiguous=True)
        gradcheck(f, x, eps=1e-4)  # GC002
        torch.autograd.gradgradcheck(f, x, check_fwd_over_rev=True, atol=0.1)  # GC002
        common_utils.gradcheck(fn=f, inputs=x, nondet_tol=1)  # GC002
        gradcheck(f, x, fastmode=True)  # GC003
    """
    assert_reports_marked_lines(write("test_it.py", source))
    write("other/pyproject.toml", "")
    assert_reports_marked_lines(write("other/test_it.py", f"{USE.strip()}  # GC001"))


def test_a_file_that_adopts_for_itself(write):
    assert not lint([write("script.py", f"import gradconf\ngradconf.adopt()\n{USE}")])
    assert lint([write("script.py", f"from gradconf import adopt\n{USE}")])


@pytest.mark.parametrize(
    ("start", "link"),
    [("y = {}", " + a"), ("y = {}", ".add(a)"), ("y = {}", ".real"), ("if {}: 0", "\nelif a: 0")],
)
def test_long_chains_are_legal(write, start, link):
    chain = start.format("torch.autograd.gradcheck(f)") + link * 600
    assert [each.code for each in lint([write("a.py", f"import torch\n{chain}")])] == ["GC001"]


@pytest.mark.parametrize("line", range(3))
def test_a_latin_1_byte_in_a_comment(tmp_path, line):
    lines = [*USE.encode().splitlines(), b"torch.autograd.gradcheck(f)  # noqa"]
    lines[line] += b"  # Andr\xe9"
    (tmp_path / "a.py").write_bytes(b"\n".join(lines))
    assert [each[1:4] for each in lint([tmp_path])] == [(2, 1, "GC001")]


def test_annotations_keep_a_file_name_as_text(write, capsys):
    write("a,b:%\n::x.py", USE)
    assert main(["lint", "--format", "github"]) == 1
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith("::error file=a%2Cb%3A%25%0A%3A%3Ax.py,line=2,col=1,title=GC001::")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_files_as_editors_write_them(tmp_path, encoding):
    text = f"""\
        # coding: {encoding.removesuffix("-sig")}
        import torch
        é = torch.autograd.gradcheck(f)
        torch.autograd.gradcheck(f)  # noqa: GC001
    """
    (tmp_path / "a.py").write_text(textwrap.dedent(text), encoding=encoding, newline="\r\n")
    assert [each[1:4] for each in lint([tmp_path])] == [(3, 5, "GC001")]
