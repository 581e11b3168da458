import ntpath
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gradconf
from gradconf.cli import files
from gradconf.cli import git as git_module
from gradconf.cli.lint import lint
from gradconf.cli.main import main
from tests.cli.test_lint import USE

NEW = "torch.autograd.gradcheck(g, x)\n"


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


def commit(folder="."):
    git("-C", folder, "init")
    git("-C", folder, "add", ".")
    git("-C", folder, "commit", "-m", "next")


def changed(path=".", revision="HEAD"):
    return [each[:2] for each in lint([Path(path)], revision)]


@pytest.mark.parametrize("variable", ["GIT_DIFF_OPTS=--unified=5", "GIT_GLOB_PATHSPECS=1"])
def test_the_users_variables_do_not_widen_a_diff(write, monkeypatch, variable):
    write("a.py", USE)
    commit()
    write("a.py", USE + NEW)
    monkeypatch.setenv(*variable.split("=", 1))
    assert changed() == [("a.py", 3)]


def test_diff_in_a_hook_of_a_linked_worktree(write, tmp_path):
    write("src/a.py", USE)
    commit()
    git("worktree", "add", tmp_path / "linked")
    source = shlex.quote(str(Path(gradconf.__file__).parents[1]))
    command = f"PYTHONPATH={source} {shlex.quote(sys.executable)} -m gradconf"
    hook = f"#!/bin/sh\n{command} lint --diff HEAD src/a.py > ../report"
    write(".git/hooks/pre-commit", hook).chmod(0o755)
    (tmp_path / "linked/src/a.py").write_text(USE + NEW)
    with pytest.raises(subprocess.CalledProcessError):
        git("-C", tmp_path / "linked", "commit", "-am", "loose")
    [line] = (tmp_path / "report").read_text().splitlines()
    assert line.startswith("src/a.py:3:1: GC001")


@pytest.fixture
def submodule(write, tmp_path):
    """`libs/sub` with an old finding, added by the second of two commits."""
    (tmp_path / "a.py").write_text(USE)
    (tmp_path / ".gitignore").write_text("made.py")
    commit(tmp_path)
    write("top.py", USE)
    commit()
    git("-c", "protocol.file.allow=always", "submodule", "add", tmp_path, "libs/sub")
    commit()


def test_a_submodule_is_compared_with_the_commit_that_was_pinned(submodule, write, monkeypatch):
    write("libs/sub/made.py", USE)
    assert changed() == []
    assert changed(revision="HEAD~") == [("libs/sub/a.py", 2)]
    write("libs/sub/a.py", USE + NEW)
    commit("libs/sub")
    assert changed() == changed("libs/sub/a.py") == [("libs/sub/a.py", 3)]
    monkeypatch.chdir("libs/sub")
    assert (changed(), changed(revision="HEAD~")) == ([], [("a.py", 3)])


def test_annotation_paths_start_at_the_repository(submodule, monkeypatch, capsys):
    top = Path.cwd()
    monkeypatch.chdir("libs")
    for path, expected in ((".", "libs/sub/a.py"), (top / "top.py", "top.py")):
        main(["lint", "--format=github", str(path)])
        assert capsys.readouterr().out.startswith(f"::error file={expected},line=2,")


@pytest.mark.parametrize("top", [".", "src"])
def test_nested_ignores_with_windows_paths(write, monkeypatch, top):
    git("init")
    write(".gitignore", "build/\nmade.py")
    for name in ("src/deep/build/a.py", "src/deep/made.py", "src/deep/kept.py"):
        write(name, USE)

    def walk(top):
        return ((folder.replace("/", "\\"), *rest) for folder, *rest in os.walk(top))

    windows = SimpleNamespace(**{**vars(os), "path": ntpath, "sep": "\\", "walk": walk})
    for module in (files, git_module):
        monkeypatch.setattr(module, "os", windows)
    assert list(files.files_under(top, ".py")) == [r"src\deep\kept.py"]
