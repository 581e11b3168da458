"""Reading JUnit XML as a stream, keeping one record for each distinct test."""

from functools import cache
from pathlib import Path
from xml.parsers import expat

from gradconf.cli.errors import UsageError
from gradconf.config.fields import CHECKS
from gradconf.policy import properties

Key = tuple[str, str]  # JUnit's classname and name
BITS = {check: 1 << position for position, check in enumerate(CHECKS)}


class Jobs:
    def __init__(self) -> None:
        self.ran: dict[Key, int] = {}  # with the bits of the checks that ran in it
        self.skipped: dict[Key, dict[str, None]] = {}  # with the reasons
        self.deselected: dict[Key, int] = {}  # the bits of checks that were on, but left out
        self.notes: set[tuple[str, str]] = set()

    def read(self, path: Path) -> None:
        key: Key | None = None
        reason: str | None = None
        ran = deselected = 0

        def close_test() -> None:
            if key is None:
                return
            if deselected:
                self.deselected[key] = self.deselected.get(key, 0) | deselected
            if reason is None:
                self.ran[key] = self.ran.get(key, 0) | ran
            elif key not in self.ran:
                self.skipped.setdefault(key, {})[reason] = None

        def element(tag: str, attributes: dict[str, str]) -> None:
            nonlocal key, reason, ran, deselected
            if tag == "property":
                name = attributes.get("name", "")
                bits = _bits(name)
                ran, deselected = ran | bits[0], deselected | bits[1]
                if name in (properties.RULE, properties.APPROVAL):
                    self.notes.add((name, attributes.get("value", "")))
            elif tag == "testcase":
                close_test()
                key = (attributes.get("classname", ""), attributes.get("name", ""))
                reason, ran, deselected = None, 0, 0
            elif tag == "skipped":
                message = attributes.get("message", "")
                if attributes.get("type") != "pytest.xfail" or message.startswith("[NOTRUN]"):
                    reason = message or "no reason given"

        def root(tag: str, attributes: dict[str, str]) -> None:
            if tag not in ("testsuites", "testsuite"):
                raise UsageError(f"{path} is not JUnit XML: it starts with <{tag}>")
            parser.StartElementHandler = element

        parser = expat.ParserCreate()
        parser.StartElementHandler = root
        try:
            with path.open("rb") as file:
                parser.ParseFile(file)
        except OSError as error:
            raise UsageError(f"{path} is missing or cannot be read: {error.strerror}") from None
        except expat.ExpatError as error:
            raise UsageError(f"{path} is empty, truncated or not XML: {error}") from None
        close_test()


@cache
def _bits(name: str) -> tuple[int, int]:
    """What a property says ran, and what it says was left out."""
    check, _, outcome = name.removeprefix(properties.PREFIX).partition(".")
    bit = BITS.get(check, 0) if name.startswith(properties.PREFIX) else 0
    return bit * (outcome in properties.RAN), bit * (outcome == properties.DESELECTED)


def key_of(test_id: str) -> Key:
    """The names that pytest writes for a test id."""
    address, bracket, parameters = test_id.partition("[")
    file, *names = address.split("::")
    *holders, name = file.removesuffix(".py").replace("/", "."), *names
    return ".".join(holders), name + bracket + parameters
