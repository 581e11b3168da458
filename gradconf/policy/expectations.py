"""`broken` and `crashes`: failures that are known, and stay visible."""

from gradconf.config.caller import caller
from gradconf.config.rules import Rule, make_rule
from gradconf.config.stack import Frame
from gradconf.errors import ConfigError
from gradconf.scopes.scope import Scope


class Expectation(Frame):
    """One entry into `broken` or `crashes`, with what the checks did inside it."""

    def __init__(self, owner: Scope, rule: Rule, source: str) -> None:
        super().__init__(owner)
        self.rule = rule
        self._source = source
        self.outcomes: dict[str, set[str]] = {name: set() for name in rule.checks}

    def finish(self) -> None:
        __tracebackhide__ = True
        if self.rule.kind != "broken":
            return
        for check, outcomes in self.outcomes.items():
            if outcomes and outcomes <= {"off", "disabled"}:
                raise ConfigError(
                    f"{self._source} names {check}, which is off in every call here. "
                    f'Turn it on with gradconf.enable("{check}"), or remove the marker'
                )
            if "passed" in outcomes and "broken" not in outcomes:
                raise AssertionError(
                    f"{check} passes now, but is marked as broken ({self.rule.reason}). "
                    f"Please remove the marker: {self._source}"
                )


class _KnownFailure(Scope):
    def __init__(self, rule: Rule, source: str) -> None:
        super().__init__()
        self._rule = rule
        self._source = source

    def open(self) -> Frame:
        return Expectation(self, self._rule, self._source)


def broken(*checks: str, reason: str, match: str | None = None) -> Scope:
    """The checks run and must fail, with a message in which the regex `match` is found."""
    source = caller("broken")
    return _KnownFailure(make_rule("broken", checks, reason, match, source), source)


def crashes(*checks: str, reason: str) -> Scope:
    """The checks would kill the process, so they never run. They are reported as debt."""
    source = caller("crashes")
    return _KnownFailure(make_rule("crashes", checks, reason, None, source), source)
