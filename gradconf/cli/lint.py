"""`gradconf lint`: finding the files, and reporting on them."""

import ast
import io
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from gradconf.cli.errors import UsageError
from gradconf.cli.git import Changes, ignored_under
from gradconf.cli.lint_rules import Rules
from gradconf.config.project import Project, find_project

# Parsing is the whole cost, so a larger run parses only the files that can have a finding.
_PARSE_ALL = 200
_NOQA = re.compile(r"#\s*noqa\b(?:\s*:\s*(?P<codes>(?:[A-Z]+\d+[,\s]*)+))?", re.IGNORECASE)
_PROSE = re.compile(
    rb"""\#[^\n\r]*"""
    rb'''|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""|"[^"\\\n]*(?:\\.[^"\\\n]*)*"'''
    rb"""|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''|'[^'\\\n]*(?:\\.[^'\\\n]*)*'""",
    re.DOTALL,
)


class Finding(NamedTuple):
    path: str
    line: int
    column: int
    code: str
    message: str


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


def _python_files(path: Path) -> Iterator[str]:
    if not path.is_dir():
        yield os.fspath(path)
        return
    ignored = ignored_under(path)
    for folder, folders, names in os.walk(path):
        folders[:] = [
            name
            for name in folders
            if name != ".git"
            and (inner := os.path.join(folder, name)) not in ignored
            and not any(os.path.exists(f"{inner}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
        ]
        files = (os.path.join(folder, name) for name in names if name.endswith(".py"))
        yield from (file.removeprefix(f".{os.sep}") for file in files if file not in ignored)


class _Checker:
    def __init__(self, project: Project) -> None:
        self.rules = Rules(project)
        self._words = [word.encode() for word in self.rules.words]
        self._stems = [a for a in self._words if not any(b in a for b in {*self._words} - {a})]
        self._pattern = re.compile(rb"(?:%b)\b" % b"|".join(map(re.escape, self._words)))

    def check(self, file: str, *, always: bool) -> list[Finding]:
        try:
            with open(file, "rb", buffering=0) as stream:
                source = stream.read()
            if not always and not self._mentions_in_code(source):
                return []
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
            problems = (
                list(self.rules.problems(Path(file), tree, source))
                if self._mentions(source)
                else []
            )
        except SyntaxError as error:
            where = (error.lineno or 1, max(error.offset or 1, 1))
            return [Finding(file, *where, "GC000", f"does not parse: {error.msg}")]
        except (OSError, ValueError, RecursionError, MemoryError) as error:
            return [Finding(file, 1, 1, "GC000", f"does not parse: {error}")]
        lines = decode_source(source).split("\n") if problems else []
        return [
            Finding(file, node.lineno, _column(lines[node.lineno - 1], node.col_offset), code, text)
            for node, code, text, last_line in problems
            if code == "GC002"
            or not _silenced(code, lines, {node.lineno, last_line or node.lineno})
        ]

    def _mentions(self, source: bytes) -> bool:
        return any(word in source for word in self._stems)

    def _mentions_in_code(self, source: bytes) -> bool:
        """Whether a word stands outside comments and strings, or could through a string."""
        if not self._mentions(source):
            return False
        hits = [
            found.start()
            for found in self._pattern.finditer(source)
            if not re.match(rb"\w", source[found.start() - 1 : found.start()])
            and not _line_before(source, found.start()).lstrip().startswith(b"#")
        ]
        for prose in _PROSE.finditer(source) if hits else ():
            if hits[0] < prose.start():
                return True
            while hits and hits[0] < prose.end():
                hit = hits.pop(0)
                if (
                    prose[0][1:-1] in self._words
                    or b"{" in source[max(prose.start(), hit - 40) : hit]
                ):
                    return True  # getattr, or an f-string
            if not hits:
                break
        return bool(hits)


def _line_before(source: bytes, position: int) -> bytes:
    return source[source.rfind(b"\n", 0, position) + 1 : position]


def _column(line: str, byte_offset: int) -> int:
    return len(line.encode()[:byte_offset].decode()) + 1


def _silenced(code: str, lines: list[str], numbers: Iterable[int]) -> bool:
    if not any(_NOQA.search(lines[number - 1]) for number in numbers):
        return False
    for token in tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline):
        is_near = token.type == tokenize.COMMENT and token.start[0] in numbers
        for found in _NOQA.finditer(token.string) if is_near else ():
            if not found["codes"] or code in re.findall(r"\w+", found["codes"].upper()):
                return True
    return False


def _as_text(finding: Finding) -> str:
    return "{}:{}:{}: {} {}".format(*finding).replace("\n", r"\n").replace("\r", r"\r")


def _as_annotation(finding: Finding) -> str:
    def escape(text: str, special: str = "") -> str:
        return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", text)

    path, line, column, code, message = finding
    place = f"file={escape(path, ':,')},line={line},col={column}"
    return f"::error {place},title={code}::{code} {escape(message)}"


FORMATS: dict[str, Callable[[Finding], str]] = {"text": _as_text, "github": _as_annotation}
