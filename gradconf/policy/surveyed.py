"""What the survey learnt of one test, as plain data that travels in a JUnit property."""

import json
from typing import NamedTuple


class Finding(NamedTuple):
    """A check that would fail."""

    check: str
    cause: str
    match: str  # a regular expression for this kind of message
    operator: str | None  # set if `match` names it, and so holds in any test
    message: str
    place: str
    needs_rule: bool  # false for a check that strict leaves off, and where no rule would help
    call_failed: bool = False  # under the test's own settings, which the test may expect


class Override(NamedTuple):
    """One place that loosens one tolerance."""

    place: str
    name: str
    value: float


class Need(NamedTuple):
    """How loose one call needs one tolerance to be. `None` means that its overrides can go."""

    name: str
    overrides: tuple[Override, ...]  # the one in force, and then those that it hides
    fallback: float  # the value without them
    least: float | None
    least_without_eps: float | None  # if the call's override of `eps` goes


class Surveyed(NamedTuple):
    test: str
    findings: list[Finding]
    calls: list[tuple[Need, ...]]

    def of_a_passing_test(self) -> "Surveyed":
        """A rule for a failure that the test expects would make the test fail."""
        return self._replace(findings=[each for each in self.findings if not each.call_failed])

    def to_json(self) -> str:
        return json.dumps([self.test, *(list(dict.fromkeys(each)) for each in self[1:])])

    @classmethod
    def from_json(cls, text: str) -> "Surveyed":
        test, findings, calls = json.loads(text)
        return cls(
            test,
            [Finding(*each) for each in findings],
            [
                tuple(Need(name, tuple(map(Override._make, by)), *rest) for name, by, *rest in call)
                for call in calls
            ],
        )
