import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from gradconf.cli import lint as lint_module
from gradconf.cli.lint import lint
from gradconf.cli.main import main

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


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def test_the_walk_skips_environments_and_goes_on_after_a_bad_file(write, capsys):
    git("init")
    for name in ("env/lib/a.py", "build/a.py", "src/made.py", "src/kept.py"):
        write(name, USE)
    write("env/pyvenv.cfg", "")
    write(".gitignore", "build/\nmade.py")
    write("bad.py", "def (:")
    assert main(["lint"]) == 1
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["bad.py:1:5:", "GC000"],
        ["src/kept.py:2:1:", "GC001"],
    ]


def test_diff_reports_only_new_lines(write):
    git("init")
    for name in ("old.py", "moved é.py", "edited.py"):
        write(name, f"{USE}# {name * 20}\n")
    git("add", ".")
    git("commit", "-m", "start")
    git("mv", "moved é.py", "renamed [1].py")
    write("edited.py", Path("edited.py").read_text() + "torch.autograd.gradcheck(g, x)\n")
    write("new.py", USE)
    assert [each[:2] for each in lint([Path()], "HEAD")] == [("edited.py", 4), ("new.py", 2)]
    assert main(["lint", "--diff=--output=oops"]) == main(["lint", "missing.py"]) == 2
    assert not Path("oops").exists()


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
