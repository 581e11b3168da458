"""Reading the output of `pytest --collect-only`, which is a list with `-q` and else a tree."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gradconf.cli.errors import UsageError

_ESCAPE = re.compile(r"\x1b(?:\[[\d;]*m|\].*?\x1b\\)")  # colours, and reports of progress
_LATER_SECTION = re.compile(r"=+ (?!test session starts).* =+")
_NODE = re.compile(r"(?P<indent> *)<(?P<kind>\w+) (?P<name>.+)>")
_ERROR = re.compile(r"_+ ERROR collecting (.+?) _+")
_FOLDERS = ("Dir", "Package")


class Listing(NamedTuple):
    tests: list[str]
    uncollected: list[str]  # the files that failed to import


def read_listing(path: Path) -> Listing:
    try:
        text = _ESCAPE.sub("", path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is missing or is not UTF-8 text: {error}") from None
    lines = [line.rstrip() for line in text.split("\n")]
    body = list(takewhile(lambda line: not _LATER_SECTION.fullmatch(line), lines))
    tests = list(_leaves(body)) or [line.strip() for line in body if "::" in line]
    uncollected = [found[1] for line in lines if (found := _ERROR.fullmatch(line))]
    if not tests and not uncollected:
        raise UsageError(
            f"{path} lists no tests. Write it with: pytest --collect-only --verbosity=-1"
        )
    return Listing(tests, uncollected)


def _leaves(lines: list[str]) -> Iterator[str]:
    nodes = [found for line in lines if (found := _NODE.fullmatch(line))]
    depths = [len(node["indent"]) // 2 for node in nodes]
    branch: list[str] = []  # each name with the separator that follows it
    for node, depth, next_depth in zip(nodes, depths, [*depths[1:], 0], strict=False):
        if node["kind"] not in _FOLDERS:
            branch[depth:] = [f"{node['name']}::"]
        else:  # the topmost is pytest's root directory, which is no part of an id
            branch[depth:] = [f"{node['name']}/" if depth else ""]
        if depth and next_depth <= depth:
            yield "".join(branch).removesuffix("::")
