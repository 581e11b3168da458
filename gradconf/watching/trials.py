"""Checking the calls that were kept of one Function, in a limited time."""

from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from torch import Tensor

from gradconf.config.fields import Layer, resolve
from gradconf.custom.identity import shortened
from gradconf.custom.recorded import Recorded
from gradconf.failure import UNDECIDED
from gradconf.function.binding import Binding
from gradconf.policy.readers import naming_culprits
from gradconf.policy.watched import Finding, Watched
from gradconf.runner import Result, run_checks
from gradconf.survey.findings import cause_of
from gradconf.watching.recorder import Sample, Seen

# Nobody chose these inputs for a check. One call of an adjoint solver can take a second, and its
# strict checks then take many minutes.
SECONDS = 30


class _OutOfTime(TimeoutError):
    """An interruption, which no check takes for an error of the function."""


class _Hurried(Binding):
    def __init__(self, *args: Any, deadline: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._deadline = deadline

    def call(self, *args: Any, **kwargs: Any) -> Any:
        self._require_time()
        return super().call(*args, **kwargs)

    def gradients(self, *args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        self._require_time()
        return super().gradients(*args, **kwargs)

    def _require_time(self) -> None:
        if monotonic() > self._deadline:
            raise _OutOfTime


def watched(seen: Seen, layer: Layer) -> Watched:
    findings: list[Finding] = []
    checked, refusal, deadline = 0, seen.refusal, monotonic() + SECONDS
    for sample in sorted(seen.samples.values(), key=lambda each: each.size):
        if checked and monotonic() > deadline:
            break
        try:
            findings += _Trial(sample, layer, deadline).findings()
            checked += 1
        except Exception as error:  # it may need what the watched code has since torn down
            _unless_urgent(error)
            refusal = f"it raised when it was called again: {error!r}"
    # What one call leaves open, another may have settled.
    for cause in ("vacuous", "too_large"):
        for check in {each.check for each in findings if each.cause == cause}:
            if sum(each.check == check for each in findings) < checked:
                findings = [each for each in findings if each[:2] != (check, cause)]
    name, place = seen.identity.name, shortened(seen.identity.place)
    return Watched(name, place, seen.calls, checked, seen.is_reached, tuple(findings), refusal)


class _Trial:
    def __init__(self, sample: Sample, layer: Layer, deadline: float) -> None:
        self._sample = sample
        self._settings = resolve((*sample.layers, layer))
        self._bind = partial(_Hurried, deadline=deadline)

    def findings(self) -> list[Finding]:
        sample = self._sample
        checks = filter(sample.gates.allows, self._settings.checks)
        found = self._run(sample.recorded, [*filter(sample.recorded.allows, checks)])
        undecided = [each.check for each in found if each.cause in UNDECIDED]
        if not undecided or (wide := sample.recorded.widened()) is None:
            return found
        try:
            again = self._run(wide, undecided)
        except Exception as error:  # a kernel may well refuse double precision
            _unless_urgent(error)
            return found
        if any(each.cause == "error" for each in again):
            return found
        return [each for each in found if each.check not in undecided] + again

    def _run(self, recorded: Recorded, checks: list[str]) -> list[Finding]:
        results: list[Result] = []
        unfinished = []
        try:
            with recorded.as_it_ran() as request, naming_culprits(False):  # it is known
                request, gates = request._replace(bind=self._bind), self._sample.gates
                run_checks(request, self._settings, checks, gates, results.append, blames=True)
        except _OutOfTime:
            done = checks.index(results[-1].check) + 1 if results else 0
            text = f"not finished in the {SECONDS} seconds that a Function gets"
            unfinished = [Finding(check, "too_large", text) for check in checks[done:]]
        return [_finding(each.check, each.error) for each in results if each.error] + unfinished


def _finding(check: str, error: Exception) -> Finding:
    cause = cause_of(error)
    text = repr(error) if cause == "error" else str(error)
    return Finding(check, cause, text.removeprefix(f"{check}: "))


def _unless_urgent(error: Exception) -> None:
    """A time limit of the user's ends the watch. A lack of memory only ends these checks."""
    if isinstance(error, TimeoutError):
        raise error
