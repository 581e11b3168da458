"""Known failures and patterns of test ids, as plain data."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from gradconf.config.fields import check_names
from gradconf.errors import ConfigError

# A prefix and no escape, since brackets and backslashes both occur in ids as themselves.
LITERAL = "literal:"


def matches_test(pattern: str, test_id: str) -> bool:
    """Whether a pattern names this test, or a folder, file, class or function that holds it."""
    return _compile_pattern(pattern).match(test_id) is not None


def literal_pattern(test_id: str) -> str:
    """The pattern that names this id, and in which no character is a wildcard."""
    return LITERAL + test_id if re.search(rf"[*?]|^{LITERAL}", test_id) else test_id


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    text = re.escape(pattern.removeprefix(LITERAL).removeprefix("./").rstrip("/"))
    if not pattern.startswith(LITERAL):
        text = re.sub(r"(\\\*)+", ".*", text).replace(r"\?", ".")
    return re.compile(text + r"(?:\Z|::|\[|/)", re.DOTALL)


class Rule(NamedTuple):
    """Checks that are `broken` or that crash, from a decorator or the project table."""

    kind: str
    checks: tuple[str, ...]
    reason: str
    match: str | None
    tests: tuple[str, ...]

    @property
    def label(self) -> str:
        """Identifies the rule in reports, whatever its position in the file."""
        where = f" in {', '.join(self.tests)}" if self.tests else ""
        matching = f" matching {self.match!r}" if self.match else ""
        return " ".join(f"{', '.join(self.checks)}{where}{matching}: {self.reason}".split())

    @property
    def brief(self) -> str:
        """The label for people, who need not see every pattern."""
        if len(self.tests) <= 2:
            return self.label
        return self._replace(tests=(f"{self.tests[0]} and {len(self.tests) - 1} more",)).label

    def applies_to(self, test_id: str) -> bool:
        return not self.tests or any(matches_test(pattern, test_id) for pattern in self.tests)

    def absorbs(self, check: str, message: str) -> bool:
        return check in self.checks and (not self.match or bool(re.search(self.match, message)))


def make_rule(
    kind: str,
    checks: Iterable[object],
    reason: object,
    match: object,
    source: str,
    tests: tuple[str, ...] = (),
) -> Rule:
    names = check_names(checks, source)
    if not isinstance(reason, str) or not reason.strip():
        raise ConfigError(f"{source}: reason={reason!r} is not valid. Say why, in a string")
    if match is not None:
        if not isinstance(match, str):
            raise ConfigError(f"{source}: match={match!r} is not valid. Use a string")
        try:
            re.compile(match)
        except re.error as error:
            raise ConfigError(
                f"{source}: match={match!r} is not a regular expression ({error}). "
                "Put a backslash before special characters"
            ) from None
    return Rule(kind, names, reason.strip(), match, tests)
