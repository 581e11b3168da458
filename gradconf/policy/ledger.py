"""What the checks of one test did, and its form as JUnit properties."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from unittest import SkipTest

from gradconf.config.project import Project
from gradconf.config.stack import Frame, RunningTest
from gradconf.policy import properties
from gradconf.policy.approvals import Policy, load_policy
from gradconf.policy.surveyed import Surveyed


class Ledger(Frame):
    def __init__(self, project: Project) -> None:
        super().__init__(None)
        self._project = project
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by check and outcome
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by check
        self.evaluations: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by check, route
        self.within_noise: Counter[str] = Counter()  # calls, by check
        self.notes: dict[tuple[str, str], None] = {}  # property names and values, in order
        self.idle_reason: str | None = None
        self.surveyed: Surveyed | None = None

    @cached_property
    def policy(self) -> Policy | None:
        return load_policy(self._project.approvals) if self._project.approvals else None

    def finish(self) -> None:
        if self.idle_reason and not self.seconds:
            raise SkipTest(self.idle_reason)

    def as_properties(self) -> Iterator[tuple[str, object]]:
        for (check, outcome), count in self.outcomes.items():
            yield f"{properties.PREFIX}{check}.{outcome}", count
        for check, seconds in self.seconds.items():
            yield f"{properties.PREFIX}{check}.{properties.SECONDS}", round(seconds, 6)
        for check, routes in self.evaluations.items():
            yield f"{properties.PREFIX}{check}.{properties.ROUTE}", routes.most_common(1)[0][0]
            yield f"{properties.PREFIX}{check}.{properties.EVALUATIONS}", routes.total()
        for check, count in self.within_noise.items():
            yield f"{properties.PREFIX}{check}.{properties.WITHIN_NOISE}", count
        yield from self.notes
        if self.surveyed:
            yield properties.SURVEY, self.surveyed.to_json()


def ledger_of(test: RunningTest) -> Ledger:
    if not isinstance(test.ledger, Ledger):
        test.ledger = Ledger(test.project)
    return test.ledger
