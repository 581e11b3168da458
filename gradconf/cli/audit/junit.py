"""Reading one job's JUnit XML as a stream, as pytest and unittest-xml-reporting write it."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from xml.parsers import expat

from gradconf.cli.audit.ids import dotted_name
from gradconf.cli.errors import UsageError
from gradconf.config.fields import CHECKS
from gradconf.policy import properties

BITS = {check: 1 << position for position, check in enumerate(CHECKS)}
_SOMETHING_RAN = 1 << len(CHECKS)

# unittest reports a subtest, and a class or module whose fixture stopped it, as a test of its own.
_SUBTEST = re.compile(r"(\w+) [\[(]")
_FIXTURE = re.compile(r"(setUp|tearDown)(?:Class|Module) \((.+)\)")
_UNLOADED = re.compile(r"unittest\.loader\.(?:_FailedTest|ModuleSkipped)\.?(.*)")
_XDIST_GROUP = re.compile(r"@[^\[\]]*\Z")


class Case:
    """What became of a test, or of a folder, module or class as a whole."""

    __slots__ = ("deselected", "error", "ran", "reasons")

    def __init__(self) -> None:
        self.ran = 0  # not zero if the test ran; holds the bits of the checks that did
        self.deselected = 0  # the bits of the checks that were on, but left out
        self.reasons: tuple[str, ...] = ()  # why it did not run
        self.error = False  # whether it could not be collected

    def merge(self, other: "Case") -> None:
        self.ran |= other.ran
        self.deselected |= other.deselected
        self.error |= other.error
        if other.reasons and other.reasons != self.reasons:
            self.reasons = tuple(dict.fromkeys(self.reasons + other.reasons))


class Job:
    """A test is filed under JUnit's dotted class name and its name; a whole under the name ""."""

    def __init__(self, path: Path) -> None:
        self.cases: defaultdict[str, dict[str, Case]] = defaultdict(dict)
        self.notes: set[tuple[str, str]] = set()
        self.ran_a_check = False
        self._path = path
        self._attributes: dict[str, str] | None = None  # of the open test case
        self._case = Case()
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
            message = attributes.get("message", "")
            is_expected_failure = attributes.get("type") in ("pytest.xfail", "XFAIL")
            if not is_expected_failure or message.startswith("[NOTRUN]"):
                self._case.reasons += (message or "no reason given",)
            self._is_whole = message == "collection skipped"
        elif tag == "property":
            name = attributes.get("name", "")
            ran, deselected = _bits(name)
            self._case.ran |= ran
            self._case.deselected |= deselected
            self.ran_a_check |= ran > _SOMETHING_RAN
            if name in (properties.RULE, properties.APPROVAL, properties.UNGOVERNED):
                self.notes.add((name, attributes.get("value", "")))
        elif tag == "failure":  # beside a skip, it is a subtest's
            self._case.ran |= _SOMETHING_RAN
        elif tag == "error":
            self._error(attributes.get("message", ""))

    def _error(self, message: str) -> None:
        if message in ("collection failure", "internal error"):
            self._is_whole = self._case.error = True
        elif message.startswith("failed on setup"):
            self._case.reasons += (message.partition("\n")[0],)

    def _close_case(self) -> None:
        case, is_whole = self._case, self._is_whole
        self._case, self._is_whole = Case(), False
        if (attributes := self._attributes) is None:
            return
        holder, name = attributes.get("classname", ""), attributes.get("name", "")
        if "timestamp" in attributes and "file" in attributes and holder.isidentifier():
            # unittest-xml-reporting names no module for a file that was run as a script.
            holder = dotted_name(attributes["file"].replace("\\", "/")) + f".{holder}"
        if not holder and (fixture := _FIXTURE.fullmatch(name)):
            if fixture[1] == "tearDown":
                return
            holder, name = fixture[2], ""
            case.reasons = case.reasons or ("failed on setup",)
        elif holder.startswith("unittest.") and (module := _UNLOADED.match(holder)):
            holder, name, case.error = f"{module[1]}.{name}".lstrip("."), "", not case.reasons
        elif is_whole:
            holder, name = f"{holder}.{name}".lstrip("."), ""
        elif " " in name and (subtest := _SUBTEST.match(name)):
            name, case.reasons = subtest[1], ()
        elif "@" in name:
            name = _XDIST_GROUP.sub("", name)
        if not (case.reasons or case.error):
            case.ran |= _SOMETHING_RAN
        if (earlier := self.cases[holder].setdefault(name, case)) is not case:
            earlier.merge(case)


@cache
def _bits(name: str) -> tuple[int, int]:
    """What a property says ran, and what it says was left out.

    Pytest files a skipped subtest as a skip of its test, so only properties show that the test ran.
    """
    if not name.startswith(properties.PREFIX):
        return 0, 0
    check, _, outcome = name.removeprefix(properties.PREFIX).partition(".")
    bit = BITS.get(check, 0)
    ran = bit | _SOMETHING_RAN if outcome in properties.RAN else 0
    return ran, bit * (outcome == properties.DESELECTED)
