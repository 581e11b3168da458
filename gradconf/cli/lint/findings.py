"""A finding, and the forms in which findings are printed."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gradconf.cli.git import from_repository


class Finding(NamedTuple):
    path: str
    line: int
    column: int
    code: str
    message: str


def _as_text(findings: Iterable[Finding]) -> Iterator[str]:
    return ("{}:{}:{}: {} {}".format(*finding) for finding in findings)


def _as_annotations(findings: Iterable[Finding]) -> Iterator[str]:
    folder_of = cache(from_repository)
    for path, line, column, code, message in findings:
        file = (folder_of(Path(path).parent) / Path(path).name).as_posix()
        place = f"file={_escape(file, ':,')},line={line},col={column}"
        yield f"::error {place},title={code}::{code} {_escape(message)}"


def _escape(text: str, special: str = "") -> str:
    return re.sub(f"[%\r\n{special}]", lambda found: f"%{ord(found[0]):02X}", text)


FORMATS: dict[str, Callable[[Iterable[Finding]], Iterator[str]]] = {
    "text": _as_text,
    "github": _as_annotations,
}
