"""Finding the user's own line behind a failure or an argument."""

import inspect
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType

from gradconf.config.stack import RunningTest

_NOT_THE_USERS = {"torch", "gradconf", "wrapt", *sys.stdlib_module_names}

Line = tuple[FrameType, int]


def place_of_error(error: BaseException, test: RunningTest) -> str:
    """The line of the user's function that failed, or else the test's line that made the call."""
    passed = [*walk_tb((error.__cause__ or error).__traceback__)]
    own, callers = [*_users(passed)], _callers()
    in_test = [line for line in callers if Path(line[0].f_code.co_filename) == test.file]
    place = _name([*own[::-1], *in_test, *callers], test)
    if not own and passed and _package(passed[-1][0]) != "gradconf":
        # The function is not to blame, and only this line shows who is.
        frame, number = passed[-1]
        place += f", raised in {frame.f_globals.get('__name__')}, line {number}"
    return place


def place_of_argument(name: str, test: RunningTest) -> str:
    """The call that gives the keyword `name` its value, through any helpers that hand it on."""
    callers = _callers()
    found = callers[:1]
    for line in callers:
        text = _call_text(line[0])
        if given := re.search(rf"\b{name}\s*=\s*(\w*)", text):
            found = [line]
            if given[1] not in inspect.getargvalues(line[0]).args:
                break
        elif not re.search(r"[(,]\s*\*\*", text):
            break
    return _name(found, test)


def relative(text: str, root: Path) -> str:
    """Shorten the paths in `text` that lie in the project."""
    return text.replace(str(root / "_")[:-1], "")


def _callers() -> list[Line]:
    """Innermost first."""
    return [*_users(walk_stack(sys._getframe()))]


def _users(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if _package(line[0]) not in _NOT_THE_USERS)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _call_text(frame: FrameType) -> str:
    span = inspect.getframeinfo(frame, context=0).positions
    if not (span and span.lineno and span.end_lineno):
        return ""
    return "".join(linecache.getlines(frame.f_code.co_filename)[span.lineno - 1 : span.end_lineno])


def _name(lines: list[Line], test: RunningTest) -> str:
    """The first of `lines`."""
    if not lines:
        return test.test_id
    frame, number = lines[0]
    return relative(f"{frame.f_code.co_filename}:{number}", test.project.root)
