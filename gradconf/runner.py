"""Running the checks of one call: resolve once, gate, run, explain."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from gradconf.call import Call, Request
from gradconf.checks import load
from gradconf.config import stack
from gradconf.config.fields import CHECKS, NEEDS, Layer, Settings, resolve, with_a_mode
from gradconf.culprit.blame import blamed
from gradconf.custom.intercept import checking
from gradconf.errors import ConfigError, PolicyError
from gradconf.failure import CheckFailed
from gradconf.function.full_precision import use_full_precision
from gradconf.function.interruptions import is_interruption
from gradconf.jacobian.verdict import Verdict
from gradconf.policy.gates import Gates
from gradconf.survey.trials import SETUP, Survey
from gradconf.turns import own_turn


class Result(NamedTuple):
    """How one check ended."""

    check: str
    error: Exception | None
    verdicts: list[Verdict]  # of the comparisons of Jacobians that it made
    evaluations: int
    seconds: float


class Plan(NamedTuple):
    """What the scope and the policy make of one call."""

    test: stack.RunningTest | None
    settings: Settings
    gates: Gates
    checks: list[str]


class _WholeCall(Call):
    """It answers for the calls that its checks derive, at another point or order."""

    blames = False
    _derived_evaluations = 0

    @property
    def evaluations(self) -> int:
        return self.binding.evaluations + self._derived_evaluations

    @contextmanager
    def derived(self, *args: Any, **kwargs: Any) -> Iterator[Call]:
        __tracebackhide__ = True
        with super().derived(*args, **kwargs) as other:
            try:
                yield other
            except CheckFailed as error:  # the search must run while that call lasts
                if self.blames and any(each.is_bug for each in other.derivatives.verdicts):
                    raise blamed(other, error, None) from error.__cause__
                raise
            finally:
                self._derived_evaluations += other.binding.evaluations


def planned(request: Request, arguments: Layer, inapplicable: Collection[str] = ()) -> Plan:
    __tracebackhide__ = True
    test = stack.running_test()
    frames = stack.frames_of(test)
    layers = (*stack.layers_of(test, frames), arguments)
    settings = with_a_mode(resolve(layers))
    gates = Gates(test, frames)
    # Only a call shows whether a plain function has parameters, so none are reported unchecked.
    may_have = isinstance(request.func, torch.nn.Module) or (
        settings.check_parameters and gates.allows("parameters")
    )
    checks = gates.admit(settings, inapplicable if may_have else (*inapplicable, "parameters"))
    return Plan(test, settings, gates, checks)


def verdict(
    request: Request, arguments: Layer, inapplicable: Collection[str], raise_exception: bool
) -> bool:
    __tracebackhide__ = True
    with own_turn():
        return _verdict(request, arguments, inapplicable, raise_exception)


def _verdict(
    request: Request, arguments: Layer, inapplicable: Collection[str], raise_exception: bool
) -> bool:
    __tracebackhide__ = True
    test, settings, gates, checks = planned(request, arguments, inapplicable)
    survey: AbstractContextManager[None] = nullcontext()
    if test is not None and test.surveying:
        run = partial(_failures, request, gates)
        survey = Survey(test, gates, settings, arguments, run, inapplicable)
    is_read = raise_exception or bool(gates.marked_broken)  # a rule may match the message
    try:
        with survey:
            if not (
                checks and run_checks(request, settings, checks, gates, _recorded(gates), is_read)
            ):
                gates.nothing_to_check(can_wait=raise_exception)
    except CheckFailed as error:
        error.__traceback__ = None  # to point at the user's line, and to let go of the tensors
        if raise_exception or error.cause in ("unsupported", "too_large"):
            raise error from error.__cause__
        return False
    return True


def _recorded(gates: Gates) -> Callable[[Result], None]:
    def record(result: Result) -> None:
        __tracebackhide__ = True
        for shown in result.verdicts:
            gates.note_verdict(result.check, shown.route, shown.evaluations, shown.within_noise)
        if not gates.record(result.check, result.error, result.seconds):
            assert result.error is not None
            raise result.error

    return record


def results_of(
    request: Request, gates: Gates, settings: Settings, checks: list[str]
) -> list[Result]:
    """Run checks, and go on after a failure. The report and the survey both do so."""
    __tracebackhide__ = True
    results: list[Result] = []
    run_checks(request, settings, checks, gates, results.append, blames=True)
    return results


def _failures(
    request: Request, gates: Gates, settings: Settings, checks: list[str]
) -> dict[str, Exception]:
    """One of the survey's runs."""
    try:
        results = results_of(request, gates, settings, checks)
    except Exception as error:
        if is_interruption(error):
            raise
        return {SETUP: error}
    return {each.check: each.error for each in results if each.error is not None}


def run_checks(
    request: Request,
    settings: Settings,
    checks: list[str],
    gates: Gates,
    deliver: Callable[[Result], None],
    blames: bool,
) -> bool:
    """Returns whether any of the checks applied. `blames`: look for the culprit of a failure."""
    __tracebackhide__ = True
    doubtful = gates.crashing.keys() | (gates.marked_broken.keys() - checks)
    usable = {check for check in settings.checks if not {check, NEEDS.get(check)} & doubtful}
    missing: set[str] = set()
    with warnings.catch_warnings(), ExitStack() as cleanup:
        cleanup.callback(checking.reset, checking.set(set()))
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            cleanup.enter_context(torch.inference_mode(False))
            cleanup.enter_context(torch.enable_grad())
        use_full_precision(cleanup)
        started, counted = perf_counter(), 0
        call = _WholeCall(request, settings, usable, cleanup)
        call.blames = blames
        if not call.binding.parameter_slots and not isinstance(request.func, torch.nn.Module):
            checks = [check for check in checks if check != "parameters"]
        for check in checks:
            if NEEDS.get(check) in missing:
                continue
            error = _attempt(check, call)
            verdicts, evaluations = call.derivatives.verdicts[:], call.evaluations - counted
            if blames and isinstance(error, CheckFailed):
                error = blamed(call, error, check)
                error.check = check
            call.derivatives.verdicts.clear()
            deliver(Result(check, error, verdicts, evaluations, perf_counter() - started))
            if error is not None:
                usable.discard(check)
                if getattr(error, "cause", "unsupported") == "unsupported":
                    missing.add(check)
            started, counted = perf_counter(), call.evaluations
    return bool(checks)


def _attempt(check: str, call: Call) -> Exception | None:
    __tracebackhide__ = True
    try:
        load(check)(call)
    except (ConfigError, PolicyError):
        raise
    except CheckFailed as error:
        error.check = check
        if error.cause == "unsupported":
            setting = CHECKS[check]
            error.text += (
                f"\n  Asked for by {setting}=True, from {call.settings.source(setting)}"
                f'\n  To opt out: @gradconf.disable("{check}"), or pass {setting}=False'
            )
        return error
    except Exception as error:
        if is_interruption(error):  # which no `broken` may absorb
            raise
        return error
    return None
