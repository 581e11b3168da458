"""`report`: every check that is on, as a table."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, overload

from gradconf.config.caller import caller
from gradconf.config.fields import NEEDS
from gradconf.policy.readers import naming_culprits
from gradconf.runner import Result, planned, results_of
from gradconf.shims import requested
from gradconf.survey.findings import cause_of
from gradconf.turns import own_turn
from gradconf.wording import columns


class Row(NamedTuple):
    """How one check ended."""

    check: str
    outcome: str  # "passed", the cause of a failure, "error", or "skipped"
    route: str  # how it was decided, or why it was skipped
    evaluations: int = 0
    seconds: float = 0.0
    error: Exception | None = None


class Report(Sequence[Row]):
    """The rows in the order in which the checks ran. The name of a check is an index too."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = tuple(rows)

    @property
    def passed(self) -> bool:
        """Whether some check ran, and none failed."""
        return {row.outcome for row in self} - {"skipped"} == {"passed"}

    def __bool__(self) -> bool:
        return self.passed  # so that `assert report(...)` cannot hide a failure

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __contains__(self, item: object) -> bool:
        return any(item in (row, row.check) for row in self)

    @overload
    def __getitem__(self, key: int | str) -> Row: ...

    @overload
    def __getitem__(self, key: slice) -> Sequence[Row]: ...

    def __getitem__(self, key: int | str | slice) -> Row | Sequence[Row]:
        return {row.check: row for row in self}[key] if isinstance(key, str) else self._rows[key]

    def __repr__(self) -> str:
        table = [("check", "outcome", "decided by", "evaluations", "time")]
        table += [
            (
                row.check,
                row.outcome,
                row.route,
                f"{row.evaluations:,}",
                f"{row.seconds * 1e3:.1f} ms",
            )
            for row in self
        ]
        messages = [
            f"{row.check}: {row.error!r}" if row.outcome == "error" else str(row.error)
            for row in self
            if row.error is not None
        ]
        return "\n\n".join(["\n".join(columns(table, numbers=2)), *messages])


def report(func: Callable[..., Any], inputs: Any, **keywords: Any) -> Report:
    """Run every check that is on, go on after a failure, and return the results.

    It takes the keywords of `gradcheck`, such as `kwargs`, `reference` and `strict=True`.
    """
    __tracebackhide__ = True
    request, arguments = requested(func, inputs, keywords, caller("report"))
    with own_turn(), naming_culprits(True):
        _, settings, gates, checks = planned(request, arguments)
        results = results_of(request, gates, settings, checks) if checks else []
    ran = {each.check: _row(each) for each in results}
    rows = []
    for check in settings.checks:
        if check in ran:
            rows.append(ran[check])
        elif not gates.allows(check):
            rows.append(Row(check, "skipped", "crashes, or GRADCONF_ONLY"))
        else:
            why = f"needs {NEEDS[check]}" if check in NEEDS else "no parameters"
            rows.append(Row(check, "skipped", why))
    return Report(rows)


def _row(result: Result) -> Row:
    outcome = "passed" if result.error is None else cause_of(result.error)
    route = "direct runs"
    if result.verdicts:
        route = max(result.verdicts, key=lambda each: (not each.passed, each.evaluations)).route
        route += ", within noise" * any(each.within_noise for each in result.verdicts)
    return Row(result.check, outcome, route, result.evaluations, result.seconds, result.error)
