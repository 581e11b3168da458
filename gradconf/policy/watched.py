"""What a watch learnt of each Function, as plain data that travels in a JUnit property."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gradconf.config.fields import CHECKS
from gradconf.policy.severity import Severity, severity_of
from gradconf.wording import columns, one_line

_SHOWN_LINES = 4  # a headline, and the numbers of a wrong entry


class Finding(NamedTuple):
    check: str
    cause: str
    message: str

    @property
    def severity(self) -> Severity:
        return severity_of(self.check, self.cause)


class Watched(NamedTuple):
    """One Function."""

    name: str
    place: str  # of its backward
    calls: int
    checked: int  # of those calls
    reached: bool  # by a gradient check in the watched code
    findings: tuple[Finding, ...]  # the worst first
    refusal: str = ""  # why some call was not checked
    accepted: bool = False  # whether `watch_allow` has removed a finding

    @property
    def check(self) -> str | None:
        return self.findings[0].check if self.findings else None

    @property
    def cause(self) -> str | None:
        return self.findings[0].cause if self.findings else None

    @property
    def faults(self) -> list[Finding]:
        """The findings that call for a fix: wrong numbers, and what can crash a program."""
        return [each for each in self.findings if each.severity <= Severity.HAZARD]

    def accepting(self, allowed: Collection[str]) -> "Watched":
        """Without the findings that `watch_allow` names."""
        left = [each for each in self.findings if not {*self.entries_for(each)} & {*allowed}]
        return self._replace(findings=tuple(left), accepted=len(left) < len(self.findings))

    def entries_for(self, finding: Finding) -> tuple[str, str]:
        return self.name, f"{self.name}:{finding.check}"

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> "Watched":
        read = cls(*json.loads(text))
        return read._replace(findings=tuple(Finding(*each) for each in read.findings))


class Found(list[Watched]):
    """A line for each Function, real bugs first."""

    @property
    def bugs(self) -> list[Watched]:
        return [each for each in self if _rank(each)[0] == Severity.BUG]

    def __repr__(self) -> str:
        return "\n".join(table_lines(self))


def merged(parts: Iterable[Watched]) -> list[Watched]:
    """One line for each Function, from those of several processes or jobs."""
    by_function = defaultdict(list)
    for each in parts:
        by_function[each.name, each.place].append(each)
    whole = []
    for (name, place), own in by_function.items():
        findings = {found[:2]: found for each in own[::-1] for found in each.findings[::-1]}
        calls, checked = sum(each.calls for each in own), sum(each.checked for each in own)
        worst_first = tuple(sorted(findings.values(), key=_order))
        reached, refusal = any(each.reached for each in own), max(each.refusal for each in own)
        whole.append(Watched(name, place, calls, checked, reached, worst_first, refusal))
    return sorted(whole, key=_rank)


def table_lines(functions: Iterable[Watched]) -> Iterator[str]:
    functions = sorted(functions, key=_rank)
    if not functions:
        yield "No custom Function was called with an input that needs a gradient."
        return
    rows = [("Function", "backward", "worst finding", "tested by", "calls")]
    for each in functions:
        worst = f"{each.check}: {each.cause}" if each.findings else "passed"
        worst += " (others accepted)" * each.accepted
        tested = "gradcheck" if each.reached else "no gradcheck"
        name, place = one_line(each.name), one_line(each.place)
        rows.append(
            (name, place, worst if each.checked else "not checked", tested, f"{each.calls:,}")
        )
    yield from columns(rows, numbers=1)
    for each in functions:
        if not each.checked:
            yield from ("", one_line(f"{each.name} was not checked: {each.refusal}"))
        elif each.findings and each.findings[0].severity < Severity.MISSING:
            first, *rest = each.findings[0].message.splitlines()[:_SHOWN_LINES] or [""]
            yield from ("", one_line(f"{each.name}, {each.check}: {first}"))
            yield from (f"  {one_line(line)}" for line in rest)


def _order(finding: Finding) -> tuple[int, int]:
    checks = [*CHECKS, finding.check]  # a later version's report may name more
    return finding.severity, checks.index(finding.check)


def _rank(function: Watched) -> tuple[int, bool, str, str]:
    severity = function.findings[0].severity if function.findings else len(Severity)
    rank = severity if function.checked else Severity.DOUBT
    return rank, function.reached, function.name, function.place
