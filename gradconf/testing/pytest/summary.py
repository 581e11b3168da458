"""The end of a pytest run. Built from the reports alone, so it is the same under xdist."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from gradconf.config.fields import CHECKS
from gradconf.config.project import Project
from gradconf.errors import ConfigError
from gradconf.policy import properties
from gradconf.policy.approvals import Approval
from gradconf.policy.surveyed import Surveyed
from gradconf.policy.unused import stale_rules, unused_approvals
from gradconf.survey.sections import survey_sections
from gradconf.testing.pytest.extent import Extent
from gradconf.testing.pytest.junit import add_suite_property
from gradconf.testing.pytest.projects import Projects
from gradconf.wording import counted, one_line

_SLOWEST = 5

Note = tuple[str, str]  # a property's name and value


class _Result(NamedTuple):
    """The last attempt at one test."""

    nodeid: str
    notes: list[Note]

    def figures(self, kind: str) -> dict[str, str]:
        """By check, the values of the properties `gradconf.<check>.<kind>`."""
        parts = ((name.split("."), value) for name, value in self.notes)
        return {words[1]: value for words, value in parts if words[2:] == [kind]}

    def surveyed(self) -> list[Surveyed]:
        return [Surveyed.from_json(text) for name, text in self.notes if name == properties.SURVEY]


class Summary:
    def __init__(self, config: pytest.Config, projects: Projects, adopts: bool) -> None:
        self._config = config
        self._projects = projects
        self._adopts = adopts
        self._extent = Extent(config)
        self._results: dict[tuple[str, object], _Result] = {}  # by test and xdist worker
        self._unfinished: set[str] = set()  # tests and files that failed or were skipped
        self._failed: set[str] = set()
        self._files: dict[str, Path] = {}  # by the first part of a node id
        self._has_run = False

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._extent.is_narrowed |= bool(items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unfinished.add(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._unfinished.add(report.nodeid)
        if report.failed:
            self._failed.add(report.nodeid)
        if report.when == "call":
            self._has_run = True
        if report.when != "teardown":
            return
        if (path := report.nodeid.partition("::")[0]) not in self._files:
            # Outside pytest's root a node id is no path, and only the location is.
            file = self._config.rootpath / path
            located = (self._config.rootpath / report.location[0]).resolve()
            self._files[path] = file if file.is_file() else located
        notes = [(n, str(value)) for n, value in report.user_properties if properties.is_ours(n)]
        key = (report.nodeid, getattr(report, "worker_id", None))
        if notes:
            self._results[key] = _Result(report.nodeid, notes)
        else:
            self._results.pop(key, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        stopped = session.shouldfail or session.shouldstop
        self._extent.is_narrowed |= bool(stopped) or exitstatus == pytest.ExitCode.INTERRUPTED
        if sentence := self._ungoverned():
            add_suite_property(self._config, properties.UNGOVERNED, sentence)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        sections: list[tuple[str, Iterable[str]]] = []
        if self._results:
            sections.append(("gradconf", [*self._table(), *self._lists()]))
        elif sentence := self._ungoverned():
            sections.append(("gradconf", [sentence]))
        if self._config.option.gradconf_survey:
            # Under -q, pytest's last line has no rule of its own, and would be pasted as TOML.
            sections += [*self._survey(), ("end of the gradconf survey", ())]
        for title, lines in sections:
            terminalreporter.section(title)
            for line in lines:
                terminalreporter.write_line(line)

    def _ungoverned(self) -> str | None:
        """What to say of a run in which a project table met no check."""
        governing = [project for project in self._run_projects() if project.governs]
        if self._results or not self._has_run or not governing:
            return None
        if self._adopts or all(project.adopt for project in governing):
            why = "adopt is on, but none of these tests made a gradient check"
        else:
            why = "calls of torch's gradcheck go to torch's own checker until it has adopt = true"
        return f"[tool.gradconf] governed no check in this run: {why}."

    def _run_projects(self) -> list[Project]:
        found = map(self._projects.readable, self._files.values())
        return list({project.root: project for project in found}.values())

    def _file_of(self, nodeid: str) -> Path:
        path = nodeid.partition("::")[0]
        return self._files.get(path) or self._config.rootpath / path

    def _by_project(self) -> Iterator[tuple[Project, list[_Result]]]:
        results = defaultdict(list)
        for result in self._results.values():
            results[self._projects.readable(self._file_of(result.nodeid)).root].append(result)
        return ((each, results[each.root]) for each in self._run_projects() if results[each.root])

    def _totals(self, kind: str) -> Counter[str]:
        totals: Counter[str] = Counter()
        for result in self._results.values():
            totals.update({check: int(n) for check, n in result.figures(kind).items()})
        return totals

    def _table(self) -> Iterator[str]:
        columns = {each: calls for each in properties.OUTCOMES if (calls := self._totals(each))}
        yield f"{'check':<22}" + "".join(f"{outcome:>11}" for outcome in columns)
        for check in CHECKS:
            if any(counts := [calls[check] for calls in columns.values()]):
                yield f"{check:<22}" + "".join(f"{count:>11}" for count in counts)

    def _lists(self) -> Iterator[str]:
        notes = Counter(note for result in self._results.values() for note in result.notes)
        passed = self._totals("passed")
        lists = {
            "passes that agreed only within the noise of finite differences": [
                f"{check}: {count} of {passed[check]}"
                for check, count in self._totals(properties.WITHIN_NOISE).items()
            ],
            "known failures": [
                f"{one_line(text)} ({counted(count, 'test')})"
                for (name, text), count in sorted(notes.items())
                if name == properties.KNOWN
            ],
            **self._unused(),
            "slowest checks": list(self._slowest()),
        }
        for heading, lines in lists.items():
            if lines:
                yield f"{heading}:"
                yield from (f"  {line}" for line in lines)

    def _slowest(self) -> Iterator[str]:
        timings = (
            (float(seconds), check, result)
            for result in self._results.values()
            for check, seconds in result.figures(properties.SECONDS).items()
        )
        slowest = heapq.nlargest(_SLOWEST, timings)
        noticeable = [each for each in slowest if round(each[0], 2)]
        for seconds, check, result in noticeable or slowest[:1]:
            line = f"{seconds:.2f}s {check} in {one_line(result.nodeid)}"
            if route := result.figures(properties.ROUTE).get(check):
                evaluations = int(result.figures(properties.EVALUATIONS)[check])
                line += f": {route}, {counted(evaluations, 'evaluation')}"
            yield line

    def _unused(self) -> dict[str, list[str]]:
        rules, approvals = [], []
        for project, results in self._by_project():
            notes = {note for result in results for note in result.notes}
            unfinished = [self._test_id(project, nodeid) for nodeid in self._unfinished]
            for rule in stale_rules(project, notes):
                patterns = rule.tests or ("*",)
                if all(self._extent.covers(project.root, p, unfinished) for p in patterns):
                    rules.append(one_line(rule.brief))
            try:
                candidates = unused_approvals(project, notes)
            except ConfigError:  # the project's tests have reported it
                continue
            approvals += [
                one_line(each.label)
                for each in candidates
                if self._extent.covers(project.root, each.test, unfinished)
                and not _may_serve_a_comparison(each, project.root)
            ]
        return {"stale broken rules, which absorbed nothing": rules, "unused approvals": approvals}

    def _test_id(self, project: Project, nodeid: str) -> str:
        name = nodeid.partition("::")[2]
        return project.test_id(self._file_of(nodeid), name).removesuffix("::")

    def _survey(self) -> Iterator[tuple[str, Iterable[str]]]:
        if not self._results:
            nothing = "No gradconf check ran. For torch's gradcheck, add --gradconf-adopt."
            yield "gradconf survey", [nothing]
        for project, results in self._by_project():
            tests = [
                surveyed if result.nodeid in self._failed else surveyed.of_a_passing_test()
                for result in results
                for surveyed in result.surveyed()
            ]
            yield from survey_sections(tests, project, self._adopts)


def _may_serve_a_comparison(approval: Approval, root: Path) -> bool:
    """Lint holds calls such as `assert_close` to approvals too, and only the audit reads those."""
    file = approval.test.partition("::")[0]
    is_gone = not set("*?:") & set(file) and not (root / file).exists()
    return approval.bounds.keys() <= {"atol", "rtol"} and not is_gone
