"""What one call may run, after every layer has had its say, and where its outcomes go."""

from collections.abc import Collection
from unittest import SkipTest

from gradconf.config.environment import ONLY, environment
from gradconf.config.fields import CHECKS, NEEDS, Settings
from gradconf.config.rules import Rule
from gradconf.config.stack import Frame, RunningTest
from gradconf.policy import properties
from gradconf.policy.expectations import Expectation
from gradconf.policy.ledger import ledger_of


class Gates:
    """The tolerance policy, `crashes`, `GRADCONF_ONLY` and `broken`, for one call."""

    def __init__(self, test: RunningTest | None, frames: list[Frame]) -> None:
        self._test = test
        self._ledger = ledger_of(test) if test else None
        self._expectations = [frame for frame in frames if isinstance(frame, Expectation)]
        self._project_rules = (
            [rule for rule in test.project.rules if rule.applies_to(test.test_id)] if test else []
        )
        self._rules = [each.rule for each in self._expectations] + self._project_rules
        self._only = environment().only
        self._within_noise: set[str] = set()
        self.has_failed = False  # a check did, and no rule absorbed it
        self.crashing = self._named("crashes")
        self.marked_broken = self._named("broken")

    def admit(self, settings: Settings, inapplicable: Collection[str] = ()) -> list[str]:
        """Enforce the policy, and return the checks to run."""
        if self._test and self._ledger and self._ledger.policy:
            test, policy = self._test, self._ledger.policy
            for approval in policy.enforce(settings, test.test_id, lenient=test.surveying):
                self._ledger.notes[properties.APPROVAL, approval.label] = None
        enabled = [check for check in settings.checks if check not in inapplicable]
        selected = [check for check in enabled if self.allows(check)]
        if self._ledger or self._expectations:
            changed = settings.changes()
            for check, setting in CHECKS.items():
                if check not in selected and check not in inapplicable:
                    self._record_unrun(check, check in enabled, setting in changed)
        return selected

    def allows(self, check: str) -> bool:
        return not self._crash_rule(check) and (self._only is None or check in self._only)

    def nothing_to_check(self, *, can_wait: bool) -> None:
        """Skip the test: at its end where possible, since a later call may have work."""
        narrowed = f"{ONLY}={','.join(self._only or ())} leaves nothing to check here. "
        reason = (
            f"{narrowed}Unset {ONLY} to run it"
            if self._only and not self.crashing
            else f"{narrowed if self._only else 'Nothing to check. '}Marked as crashing: "
            + "; ".join(dict.fromkeys(rule.label for rule in self.crashing.values()))
        )
        if not (self._ledger and can_wait):
            raise SkipTest(reason)
        self._ledger.idle_reason = reason

    def record(self, check: str, error: Exception | None, seconds: float) -> bool:
        """Note how a check ended. Returns whether the call goes on."""
        absorbing = self.absorbing(check, error) if error else []
        self._count(check, "passed" if error is None else "broken" if absorbing else "failed")
        if self._ledger:
            self._ledger.seconds[check] += seconds
        for rule in absorbing:
            self._note_known(check, rule)
        goes_on = error is None or bool(absorbing)
        self.has_failed |= not goes_on
        return goes_on

    def note_verdict(self, check: str, route: str, evaluations: int, within_noise: bool) -> None:
        """Note how one comparison of Jacobians was decided. A check may make several."""
        if self._ledger:
            self._ledger.evaluations[check][route] += evaluations
            if within_noise and check not in self._within_noise:
                self._within_noise.add(check)
                self._ledger.within_noise[check] += 1

    def stop_counting(self) -> None:
        """The runs that follow are the survey's, and no part of the test's record."""
        self._ledger = None

    def absorbing(self, check: str, error: Exception) -> list[Rule]:
        """The `broken` rules that cover this failure."""
        message = str(error)
        return [r for r in self._rules if r.kind == "broken" and r.absorbs(check, message)]

    def _named(self, kind: str) -> dict[str, Rule]:
        return {name: rule for rule in self._rules if rule.kind == kind for name in rule.checks}

    def _crash_rule(self, check: str) -> Rule | None:
        return self.crashing.get(check) or self.crashing.get(NEEDS.get(check, ""))

    def _record_unrun(self, check: str, enabled: bool, switched: bool) -> None:
        if enabled and (rule := self._crash_rule(check)):
            self._count(check, "crashing")
            self._note_known(check, rule)
        elif enabled:
            self._count(check, properties.DESELECTED)
        elif self._only is None or check in self._only:
            self._count(check, "disabled" if switched else "off")

    def _count(self, check: str, outcome: str) -> None:
        if self._ledger and outcome != "off":
            self._ledger.outcomes[check, outcome] += 1
        for expectation in self._expectations:
            if check in expectation.outcomes:
                expectation.outcomes[check].add(outcome)

    def _note_known(self, check: str, rule: Rule) -> None:
        if self._ledger:
            self._ledger.notes[properties.KNOWN, f"{check} {rule.kind}: {rule.reason}"] = None
            if rule in self._project_rules:
                self._ledger.notes[properties.RULE, rule.label] = None
