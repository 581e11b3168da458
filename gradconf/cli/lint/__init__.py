"""`gradconf lint`: checking each file under the rules of its own project."""

import ast
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from gradconf.cli.errors import UsageError
from gradconf.cli.files import files_under
from gradconf.cli.git import Changes
from gradconf.cli.lint.findings import Finding
from gradconf.cli.lint.mentions import Mentions
from gradconf.cli.lint.rules import Rules
from gradconf.cli.lint.source import Source
from gradconf.config.project import Project, find_project

# Parsing is the whole cost, so a larger run parses only the files that can have a finding.
_PARSE_ALL = 200


def lint(paths: Sequence[Path], revision: str | None = None) -> list[Finding]:
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist")
    start = paths[0] if paths[0].is_dir() else paths[0].parent
    changes = None if revision is None else Changes(start, revision)

    @cache
    def checker_of(folder: str) -> _Checker:
        parent = os.path.dirname(folder)
        if parent != folder and not os.path.isfile(f"{folder}/pyproject.toml"):
            return checker_of(parent)
        return _Checker(find_project(Path(folder)))

    files = dict.fromkeys(file for path in paths for file in _python_files(path))
    findings = []
    for file in files:
        checker = checker_of(os.path.dirname(os.path.abspath(file)))
        found = checker.check(file, always=len(files) <= _PARSE_ALL)
        if found and changes and (lines := changes.lines(Path(file))) is not None:
            found = [f for f in found if f.line in lines or (lines and f.code == "GC000")]
        findings += found
    return sorted(set(findings))


def approvals_for_comparisons(project: Project) -> set[str]:
    """The labels of the approvals that cover a forward comparison somewhere in the project."""
    checker = _Checker(project)
    for file in _python_files(project.root):
        checker.check(file, always=False)
    return checker.rules.used_by_comparisons


def _python_files(path: Path) -> Iterable[str]:
    return files_under(os.fspath(path), ".py") if path.is_dir() else [os.fspath(path)]


class _Checker:
    def __init__(self, project: Project) -> None:
        self.rules = Rules(project)
        self._mentions = Mentions(self.rules.words)

    def check(self, file: str, *, always: bool) -> list[Finding]:
        try:
            with open(file, "rb", buffering=0) as stream:
                content = stream.read()
            if not always and not self._mentions.in_code(content):
                return []
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(content)
        except SyntaxError as error:
            where = (error.lineno or 1, max(error.offset or 1, 1))
            return [Finding(file, *where, "GC000", f"does not parse: {error.msg}")]
        except (OSError, ValueError, RecursionError, MemoryError) as error:
            return [Finding(file, 1, 1, "GC000", f"does not parse: {error}")]
        if not self._mentions.anywhere(content):
            return []
        source = Source(content)
        return [
            Finding(file, node.lineno, source.column(node.lineno, node.col_offset), code, text)
            for node, code, text, last_line in self.rules.problems(Path(file), tree, content)
            if code == "GC002"
            or not any(source.silences(n, code) for n in (node.lineno, last_line or node.lineno))
        ]
