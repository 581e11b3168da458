"""Reading one job's JUnit XML as a stream, as pytest and unittest-xml-reporting write it."""

import re
from collections import defaultdict
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple
from xml.parsers import expat

from gradconf.cli.audit.ids import dotted_name
from gradconf.cli.errors import UsageError
from gradconf.config.fields import CHECKS
from gradconf.policy import properties

BITS = {check: 1 << position for position, check in enumerate(CHECKS)}
_SOMETHING_RAN = 1 << len(CHECKS)
_NOTES = (properties.RULE, properties.APPROVAL, properties.UNGOVERNED, properties.WATCH)

# unittest reports a subtest, and a class or module whose fixture stopped it, as a test of its own.
_SUBTEST = re.compile(r"(\w+) [\[(]")
_FIXTURE = re.compile(r"(setUp|tearDown)(?:Class|Module) \((.+)\)")
_UNLOADED = re.compile(r"unittest\.loader\.(?:_FailedTest|ModuleSkipped)\.?(.*)")
_EXPECTED_FAILURES = ("pytest.xfail", "XFAIL")
_XDIST_GROUP = re.compile(r"@[^\[\]]*\Z")


class Case(NamedTuple):
    """What became of a test, or of a folder, module or class as a whole.

    Most tests fare alike, so the caches below let them share one object.
    """

    ran: int = 0  # not zero if the test ran; holds the bits of the checks that did
    deselected: int = 0  # the bits of the checks that were on, but left out
    reasons: tuple[str, ...] = ()  # why it did not run
    error: bool = False  # whether it could not be collected


UNCOLLECTED = Case(error=True)
_NOTHING = Case()
_RAN = Case(ran=_SOMETHING_RAN)


@lru_cache
def merged(a: Case, b: Case) -> Case:
    reasons = () if a.ran or b.ran else tuple(dict.fromkeys(a.reasons + b.reasons))
    return Case(a.ran | b.ran, a.deselected | b.deselected, reasons, a.error or b.error)


@lru_cache
def _stopped(case: Case, reason: str) -> Case:
    return merged(case, Case(reasons=(reason,)))


class Job:
    """A test is filed under JUnit's dotted class name and its name; a whole under the name ""."""

    def __init__(self, path: Path) -> None:
        self.cases: defaultdict[str, dict[str, Case]] = defaultdict(dict)
        self.notes: set[tuple[str, str]] = set()
        self.ran_a_check = False
        self._path = path
        self._attributes: dict[str, str] | None = None  # of the open test case
        self._case = _NOTHING
        self._is_whole = False
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler = self._root
        try:
            with path.open("rb") as file:
                self._parser.ParseFile(file)
        except OSError as error:
            raise UsageError(f"{path} is missing or cannot be read: {error.strerror}") from None
        except expat.ExpatError as error:
            raise UsageError(f"{path} is empty, truncated or not XML: {error}") from None
        except (LookupError, ValueError) as error:
            raise UsageError(f"{path} must be saved in UTF-8: {error}") from None
        self._close_case()
        del self._parser  # its handler makes a cycle, and the program collects no garbage

    def _root(self, tag: str, attributes: dict[str, str]) -> None:
        if tag not in ("testsuites", "testsuite"):
            raise UsageError(f"{self._path} is not JUnit XML: it starts with <{tag}>")
        self._parser.StartElementHandler = self._element

    def _element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "testcase" or tag == "testsuite":
            self._close_case()
            self._attributes = attributes if tag == "testcase" else None
        elif tag == "skipped":
            message = attributes.get("message") or "no reason given"
            if attributes.get("type") not in _EXPECTED_FAILURES or message.startswith("[NOTRUN]"):
                self._case = _stopped(self._case, message)
            self._is_whole = message == "collection skipped"
        elif tag == "property":
            name = attributes.get("name", "")
            if (told := _told_by(name)) is not _NOTHING:
                self._case = merged(self._case, told)
                self.ran_a_check |= told.ran > _SOMETHING_RAN
            elif name in _NOTES:
                self.notes.add((name, attributes.get("value", "")))
        elif tag == "failure":  # beside a skip, it is a subtest's
            self._case = merged(self._case, _RAN)
        elif tag == "error":
            message = attributes.get("message", "")
            if message in ("collection failure", "internal error"):
                self._case, self._is_whole = UNCOLLECTED, True
            elif message.startswith("failed on setup"):
                self._case = _stopped(self._case, message.partition("\n")[0])

    def _close_case(self) -> None:
        case, self._case = self._case, _NOTHING
        if (attributes := self._attributes) is None:
            return
        holder, name = attributes.get("classname", ""), attributes.get("name", "")
        if self._is_whole:
            holder, name, self._is_whole = f"{holder}.{name}".lstrip("."), "", False
        elif " " in name or "." not in holder or "unittest" in holder:
            holder, name, case = _from_unittest(attributes, case)
        if "@" in name:
            name = _XDIST_GROUP.sub("", name)
        if case is _NOTHING:
            case = _RAN
        elif not (case.reasons or case.error):
            case = merged(case, _RAN)
        cases = self.cases[holder]
        cases[name] = merged(cases[name], case) if name in cases else case


def _from_unittest(attributes: dict[str, str], case: Case) -> tuple[str, str, Case]:
    """The holder, name and outcome that an entry stands for, if it is one of unittest's own."""
    holder, name = attributes.get("classname", ""), attributes.get("name", "")
    if not holder and (fixture := _FIXTURE.fullmatch(name)):
        is_setup_error = fixture[1] == "setUp" and not case.reasons
        return fixture[2], "", _stopped(case, "failed on setup") if is_setup_error else case
    if module := _UNLOADED.match(holder):
        return f"{module[1]}.{name}".lstrip("."), "", case if case.reasons else UNCOLLECTED
    # A file that ran as a script has no module's name. Pytest gives a test no timestamp.
    if holder.isidentifier() and "timestamp" in attributes and "file" in attributes:
        holder = dotted_name(attributes["file"].replace("\\", "/")) + f".{holder}"
    subtest = _SUBTEST.match(name)
    return (holder, subtest[1], _RAN) if subtest else (holder, name, case)


@cache
def _told_by(name: str) -> Case:
    """What a property says ran, or was left out.

    Pytest files a skipped subtest as a skip of its test, so only properties show that the test ran.
    """
    check, _, outcome = name.removeprefix(properties.PREFIX).partition(".")
    if not name.startswith(properties.PREFIX):
        return _NOTHING
    if outcome in properties.RAN:
        return Case(ran=BITS.get(check, 0) | _SOMETHING_RAN)
    return Case(deselected=BITS.get(check, 0)) if outcome == properties.DESELECTED else _NOTHING
