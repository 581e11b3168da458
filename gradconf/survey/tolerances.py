"""The overrides that can go or be tightened, and the approvals for the rest."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradconf.config.project import Project
from gradconf.config.rules import matches_test
from gradconf.config.tables import toml_string
from gradconf.policy.approvals import Policy, load_policy
from gradconf.policy.surveyed import Need, Override, Surveyed
from gradconf.survey.patterns import Patterns
from gradconf.wording import one_line

_FILE = "gradconf-approvals.toml"

Bounds = tuple[tuple[str, float], ...]


def values_to_keep(tests: Iterable[Surveyed]) -> dict[Override, float | None]:
    """For each override, the least value at which all its calls pass, or `None` if it can go."""
    calls = [call for each in tests for call in each.calls]
    kept: dict[Override, float | None] = {
        override: None for call in calls for need in call for override in need.overrides
    }

    def keep(need: Need, value: float | None) -> None:
        if need.overrides and value is not None:
            kept[need.overrides[0]] = max(value, kept[need.overrides[0]] or 0)

    for step in (need for call in calls for need in call if need.name == "eps"):
        keep(step, step.least)
    for call in calls:
        step_stays = any(kept[by] for need in call if need.name == "eps" for by in need.overrides)
        for need in call:
            keep(need, need.least if step_stays else need.least_without_eps)
    return kept


def override_lines(kept: dict[Override, float | None]) -> Iterator[str]:
    lists: dict[str, list[str]] = defaultdict(list)
    for override in sorted(kept, key=lambda each: (_in_reading_order(each.place), each[1:])):
        line = f"{one_line(override.place)}: {override.name}={override.value!r}"
        if (least := kept[override]) is None:
            lists["Remove these overrides, since every call passes without them"].append(line)
        elif least < override.value:
            lists["Tighten these to the least value that passes"].append(f"{line} -> {least!r}")
        else:
            lists["These are needed as they are"].append(line)
    for heading in sorted(lists):
        yield f"{heading} ({len(lists[heading])}):"
        yield from (f"  {line}" for line in lists[heading])
    if not lists:
        yield "No call loosens a tolerance."


def approval_lines(
    tests: list[Surveyed], kept: dict[Override, float | None], patterns: Patterns, project: Project
) -> Iterator[str]:
    """What the approvals file still lacks once the overrides are removed and tightened."""
    policy = load_policy(project.approvals) if project.approvals else Policy.of_defaults()
    wanted: dict[Bounds, set[str]] = defaultdict(set)
    for each in tests:
        for bounds in _unapproved(each, kept, policy):
            wanted[bounds].add(each.test)
    if not project.approvals:
        yield f'# Save this as {_FILE}, and add to [tool.gradconf]: approvals = "{_FILE}"'
        yield "approvers = []  # the people who may sign"
    elif not wanted:
        yield "# Nothing to add."
    entries = [(name, bounds) for bounds, ids in wanted.items() for name in patterns.naming(ids)]
    for pattern, bounds in sorted(entries):
        yield from ("", "[[approval]]", f"test = {toml_string(pattern)}")
        yield from (f"{name} = {value!r}" for name, value in bounds)
        yield from ('reason = ""', 'approved_by = ""')


def _unapproved(test: Surveyed, kept: dict[Override, float | None], policy: Policy) -> list[Bounds]:
    """One entry, or two if the test has steps on both sides of the limit."""
    above: dict[str, float] = {}
    below: dict[str, float] = {}
    for need in (need for call in test.calls for need in call):
        staying = (value for by in need.overrides if (value := kept[by]) is not None)
        name, value = need.name, next(staying, need.fallback)
        signed = (matches_test(each.test, test.test) for each in policy.covering(name, value))
        if policy.needs_approval(name, value) and not any(signed):
            side, farthest = (above, max) if value > policy.limits[name] else (below, min)
            side[name] = farthest(value, side.get(name, value))
    sides = [above, below] if "eps" in above else [above | below]
    return [tuple(sorted(side.items())) for side in sides if side]


def _in_reading_order(place: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), place)
