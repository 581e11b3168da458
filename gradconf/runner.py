"""Running the checks of one call: resolve once, gate, run, explain."""

import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from time import perf_counter

import torch

from gradconf.call import Call, Request
from gradconf.checks import load
from gradconf.config import stack
from gradconf.config.fields import CHECKS, NEEDS, Layer, Settings, resolve, with_a_mode
from gradconf.errors import ConfigError, PolicyError
from gradconf.failure import CheckFailed
from gradconf.function.interruptions import is_interruption
from gradconf.policy.gates import Gates
from gradconf.survey.trials import SETUP, Survey
from gradconf.turns import own_turn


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
    survey: AbstractContextManager[None] = nullcontext()
    if test is not None and test.surveying:
        run = partial(_failures, request, gates)
        survey = Survey(test, gates, settings, arguments, run, inapplicable)
    try:
        with survey:
            if not (checks and _run(request, settings, checks, gates, gates.record)):
                gates.nothing_to_check(can_wait=raise_exception)
    except CheckFailed as error:
        if raise_exception or error.cause in ("unsupported", "too_large"):
            raise error.with_traceback(None) from error.__cause__  # point at the user's line
        return False
    return True


def _failures(
    request: Request, gates: Gates, settings: Settings, checks: list[str]
) -> dict[str, Exception]:
    """One of the survey's runs, which goes on after a failure."""
    found = {}

    def goes_on(check: str, error: Exception | None, seconds: float) -> bool:
        if error is not None:
            found[check] = error
        return True

    try:
        _run(request, settings, checks, gates, goes_on)
    except Exception as error:
        if is_interruption(error):
            raise
        found[SETUP] = error
    return found


def _run(
    request: Request,
    settings: Settings,
    checks: list[str],
    gates: Gates,
    goes_on: Callable[[str, Exception | None, float], bool],
) -> bool:
    """Returns whether any of the checks applied."""
    __tracebackhide__ = True
    doubtful = gates.crashing.keys() | (gates.marked_broken.keys() - checks)
    usable = {check for check in settings.checks if not {check, NEEDS.get(check)} & doubtful}
    missing: set[str] = set()
    with warnings.catch_warnings(), ExitStack() as cleanup:
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            cleanup.enter_context(torch.inference_mode(False))
            cleanup.enter_context(torch.enable_grad())
        started = perf_counter()
        call = Call(request, settings, usable, cleanup)
        if not call.binding.parameter_slots and not isinstance(request.func, torch.nn.Module):
            checks = [check for check in checks if check != "parameters"]
        for check in checks:
            if NEEDS.get(check) in missing:
                continue
            error = _attempt(check, call)
            while call.derivatives.verdicts:
                shown = call.derivatives.verdicts.pop()
                gates.note_verdict(check, shown.route, shown.evaluations, shown.within_noise)
            if not goes_on(check, error, perf_counter() - started):
                assert error is not None
                raise error
            if error is not None:
                usable.discard(check)
                if getattr(error, "cause", "unsupported") == "unsupported":
                    missing.add(check)
            started = perf_counter()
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
