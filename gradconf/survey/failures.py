"""The survey's failures by kind, and the table that makes a strict run pass today."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradconf.config.fields import resolve
from gradconf.config.project import Project
from gradconf.config.tables import toml_string
from gradconf.policy.severity import Severity, severity_of
from gradconf.policy.surveyed import Finding, Surveyed
from gradconf.survey.patterns import Patterns
from gradconf.wording import counted, one_line


class Group(NamedTuple):
    first: Finding
    tests: set[str]

    @property
    def rank(self) -> tuple[int, int]:
        severity = severity_of(self.first.check, self.first.cause)
        if severity is Severity.HAZARD and not self.first.needs_rule:
            severity = Severity.DOUBT
        return severity, -len(self.tests)


def groups_of(tests: Iterable[Surveyed]) -> list[Group]:
    groups: dict[object, Group] = {}
    for each in sorted(tests, key=lambda each: each.test):
        for found in each.findings:
            key = (found.check, found.cause, found.match, found.needs_rule)
            groups.setdefault(key, Group(found, set())).tests.add(each.test)
    return sorted(groups.values(), key=lambda group: group.rank)


def failure_lines(groups: list[Group]) -> Iterator[str]:
    if not groups:
        yield "No strict check failed, and neither did second_order."
    for found, tests in groups:
        yield f"{found.check:<22}{found.cause:<18}{counted(len(tests), 'test')}"
        yield from (f"  {one_line(line)}" for line in found.message.splitlines())
        yield f"  at {one_line(found.place)}"
        yield f"  in {one_line(min(tests))}{' and others' * (len(tests) > 1)}"
    if any(found.check == "second_order" and not found.needs_rule for found, _ in groups):
        yield ""
        yield "Strict leaves second_order off, so its failures need no rule. To keep checking it,"
        yield "set check_second_order = true in [tool.gradconf] and survey again."


def table_lines(
    groups: list[Group], patterns: Patterns, project: Project, adopts: bool
) -> Iterator[str]:
    """What `pyproject.toml` still lacks."""
    keys = ["adopt = true"] * (adopts and not project.adopt)
    keys += ["strict = true"] * (not resolve(project.layers).strict)
    rules = [group for group in groups if group.first.needs_rule]
    if not keys and not rules:
        yield "# Nothing to add."
    if keys:
        yield "# Under the existing [tool.gradconf]:" if project.layers else "[tool.gradconf]"
        yield from keys
    for group in rules:
        yield from _rule(group, patterns)


def _rule(group: Group, patterns: Patterns) -> Iterator[str]:
    found = group.first
    yield ""
    yield "[[tool.gradconf.broken]]"
    yield f"checks = [{toml_string(found.check)}]"
    yield f"match = {toml_string(found.match)}"
    if found.operator:
        yield f"reason = {toml_string(f'{found.operator} does not support {found.check}')}"
        return
    yield "tests = ["
    yield from (f"    {toml_string(pattern)}," for pattern in patterns.naming(group.tests))
    yield "]"
    bug = ", a real bug to fix" if severity_of(found.check, found.cause) is Severity.BUG else ""
    yield f"reason = {toml_string(f'the survey found: {found.cause}{bug}')}"
