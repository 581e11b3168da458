"""The end of a pytest run. Built from the reports alone, so it is the same under xdist."""

import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from gradconf.config.fields import CHECKS
from gradconf.config.project import Project
from gradconf.policy import properties
from gradconf.testing.survey import survey_lines

_SLOWEST = 5


class Summary:
    def __init__(self, project: Project, surveying: bool) -> None:
        self._project = project
        self._surveying = surveying
        self._calls: Counter[tuple[str, str]] = Counter()
        self._notes: Counter[tuple[str, str]] = Counter()
        self._timings: list[tuple[float, str, str]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown":
            return
        for name, value in report.user_properties:
            if not str(name).startswith(properties.PREFIX):
                continue
            check, _, outcome = name.removeprefix(properties.PREFIX).partition(".")
            if outcome == properties.SECONDS:
                self._timings.append((float(str(value)), check, report.nodeid))
            elif outcome in properties.OUTCOMES:
                self._calls[check, outcome] += int(str(value))
            else:
                self._notes[name, str(value)] += 1

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        sections = {}
        if self._calls:
            sections["gradconf"] = [*self._table(), *self._lists()]
        if self._surveying:
            findings = [value for name, value in self._notes if name == properties.SURVEY]
            nothing = ["No gradconf check ran. For torch's gradcheck, add --gradconf-adopt."]
            sections["gradconf survey"] = list(survey_lines(findings)) if self._calls else nothing
        for title, lines in sections.items():
            terminalreporter.section(title)
            for line in lines:
                terminalreporter.write_line(line)

    def _table(self) -> Iterator[str]:
        yield f"{'check':<22}" + "".join(f"{outcome:>11}" for outcome in properties.OUTCOMES)
        for check in CHECKS:
            counts = [self._calls[check, outcome] for outcome in properties.OUTCOMES]
            if any(counts):
                yield f"{check:<22}" + "".join(f"{count:>11}" for count in counts)

    def _lists(self) -> Iterator[str]:
        from gradconf.cli.unused import unused_entries  # brings the linter, which few runs need

        known = [
            f"{text} ({count} test{'s' * (count != 1)})"
            for (name, text), count in sorted(self._notes.items())
            if name == properties.KNOWN
        ]
        slowest = [
            f"{seconds:.2f}s {check} in {test}"
            for seconds, check, test in heapq.nlargest(_SLOWEST, self._timings)
        ]
        unused = unused_entries(self._project, self._notes)
        for heading, lines in {
            "known failures": known,
            **unused,
            "slowest checks": slowest,
        }.items():
            if lines:
                yield f"{heading}:"
                yield from (f"  {line}" for line in lines)
