"""What `--gradconf-survey` found, and the rules that make a strict run pass today."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradconf.config.tables import toml_string

_REAL_BUGS = ("wrong_gradient", "mutation")
_ORDER = (*_REAL_BUGS, "nondeterministic", "error", "vacuous", "kink", "precision", "too_large")


class _Group(NamedTuple):
    check: str
    cause: str
    operator: str | None

    @property
    def rank(self) -> tuple[int, str, str]:
        place = _ORDER.index(self.cause) if self.cause in _ORDER else len(_ORDER)
        return place, self.check, self.operator or ""


def survey_lines(findings: Iterable[str]) -> Iterator[str]:
    tests: defaultdict[_Group, set[str]] = defaultdict(set)
    for finding in findings:
        check, cause, operator, test_id = json.loads(finding)
        tests[_Group(check, cause, operator)].add(test_id)
    if not tests:
        yield "No strict check failed. Set strict = true in [tool.gradconf]."
        return
    groups = sorted(tests, key=lambda group: group.rank)
    yield f"{'check':<22}{'cause':<18}{'tests':>5}  operator, or first test"
    for group in groups:
        example = group.operator or min(tests[group])
        yield f"{group.check:<22}{group.cause:<18}{len(tests[group]):>5}  {example}"
    yield ""
    yield "# With strict = true in [tool.gradconf], these rules make the suite pass today."
    for group in groups:
        yield from _rule(group, tests[group])


def _rule(group: _Group, tests: set[str]) -> Iterator[str]:
    yield ""
    yield "[[tool.gradconf.broken]]"
    yield f"checks = [{toml_string(group.check)}]"
    if group.operator:
        yield f"match = {toml_string(f': {re.escape(group.operator)} does not support')}"
        yield f"reason = {toml_string(f'{group.operator} does not support {group.check}')}"
        return
    yield "tests = ["
    yield from (f"    {toml_string(test)}," for test in sorted(tests))
    yield "]"
    bug = ", a real bug to fix" if group.cause in _REAL_BUGS else ""
    yield f"reason = {toml_string(f'the survey found: {group.cause}{bug}')}"
