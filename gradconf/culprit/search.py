"""Finding what is to blame for a wrong gradient, and confirming it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from math import isfinite
from typing import NamedTuple

from gradconf.call import Call
from gradconf.checks import load
from gradconf.culprit.functions import Applied, Functions
from gradconf.culprit.nans import origin_of_nan
from gradconf.culprit.replays import Replays
from gradconf.culprit.tap import at
from gradconf.culprit.witness import Witness, witness_of
from gradconf.custom.identity import Identity, identify
from gradconf.custom.rebinding import IS_COMPILED
from gradconf.custom.recorded import Recorded
from gradconf.elsewhere import with_short_sweeps
from gradconf.failure import UNDECIDED, WRONG, CheckFailed
from gradconf.function.gradient_binding import GradientBinding
from gradconf.function.interruptions import is_interruption

MOST_NAMED = 3
_MOST_CHECKED = 12  # calls that are checked alone
_BY_AN_ORACLE = (
    "backward_ad",
    "forward_ad",
    "parameters",
    "second_order",
    "shapes",
    "special_values",
)


class Culprit(NamedTuple):
    label: str
    evidence: str


def find_culprits(call: Call, error: CheckFailed, checks: Sequence[str]) -> list[Culprit]:
    """`checks` are those under which a faulty Function would fail alone."""
    is_first_order = not isinstance(call.binding, GradientBinding)
    # Reverse mode can stand for forward mode only if it is seen to give the same wrong number.
    is_reverse = "backward_ad" in checks
    if is_reverse or (checks == ["forward_ad"] and isinstance(error.analytical, float)):
        witness = _if_true(call, witness_of(call, error))
        found = _by_witness(witness, checks) if witness else []
        if not found and is_reverse and is_first_order:
            found = _in_double(call, error, checks)
        if found or (witness and is_first_order):
            return found
    if call.request.reference is not None:  # which says nothing of a Function alone
        checks = [check for check in checks if check not in _BY_AN_ORACLE]
    elif is_first_order and error.output_index is not None:
        # Without a share to show for it, a Function that fails alone may still be harmless here.
        checks = [check for check in checks if check != "backward_ad"]
    return _only_one_to_fail(call, checks) if checks else []


def checked_function(call: Call) -> Identity | None:
    """The Function whose `apply` is checked, if nothing is wrapped around it."""
    owner = getattr(call.request.func, "__self__", None)
    return identify(owner) if isinstance(owner, type) else None


def _if_true(call: Call, witness: Witness | None) -> Witness | None:
    """Finite differences speak for a reference only where they give its derivative."""
    reference = call.derivatives.reference
    if witness is None or reference is None or not isfinite(witness.analytical):
        return witness
    return witness if reference.using(witness.agrees_with) else None


def _by_witness(witness: Witness, checks: Sequence[str]) -> list[Culprit]:
    if not isfinite(witness.analytical):
        origin = origin_of_nan(witness)
        return [Culprit(origin, "The gradient is finite until it gets there.")] if origin else []
    functions = Functions()
    # At second order, the gradients that a call passes on are not those of the witness.
    if not isinstance(witness.call.binding, GradientBinding):
        witness.by_autograd(functions)
        in_graph = set(filter(None, map(identify, witness.call.binding.functions)))
        if IS_COMPILED and in_graph - {each.identity for each in functions.calls.values()}:
            return []  # a call went unseen, and its forward would look like a cut
        witness.by_differences(functions)
    return _confirmed(witness, functions, checks)


def _in_double(call: Call, error: CheckFailed, checks: Sequence[str]) -> list[Culprit]:
    """Where the function's own dtype is too coarse for a witness, and it accepts another."""
    if (wide := Recorded(call.request._replace(reference=None), {}).widened()) is None:
        return []
    place = copy(error)
    place.analytical = place.numerical = None
    try:
        with Call.derived(call, wide.request) as other:
            witness = _if_true(call, witness_of(other, place))
            return _by_witness(witness, checks) if witness else []
    except Exception as refusal:
        if is_interruption(refusal):
            raise
        return []


def _only_one_to_fail(call: Call, checks: Sequence[str]) -> list[Culprit]:
    with (functions := Functions()).on(call.binding):
        results = call.subject.run(call.binding.tensors)
    call.subject.gradient_at(call.binding.tensors, results, call.cotangents())
    failing: dict[Identity, Culprit] = {}
    for each in _in_turns([each for each in functions.calls.values() if each.given]):
        if each.identity not in failing and (found := _if_it_fails(call, each, checks)):
            failing[each.identity] = found
    return list(failing.values()) if len(failing) == 1 else []


def _confirmed(witness: Witness, functions: Functions, checks: Sequence[str]) -> list[Culprit]:
    calls = sorted(functions.calls.values(), key=lambda each: -abs(each.share(witness.step)))
    replays = Replays(witness, functions)
    found: list[Culprit] = []
    for suspect in replays.guilty()[:MOST_NAMED]:
        if isinstance(suspect, Identity):
            worst = next(each for each in calls if each.identity == suspect)
            # Where it is the whole function, checking it alone would only repeat the failure.
            is_whole = len(calls) == 1 and suspect == checked_function(witness.call)
            alone = (
                _failed_alone(worst, checks)
                if is_whole
                else _if_it_fails(witness.call, worst, checks)
            )
            found += [alone] if alone else []
        elif isinstance(suspect, str):
            found.append(Culprit(suspect, "The mismatch goes without that hook."))
        else:
            evidence = "It cuts the graph, and the mismatch goes when that value is held still."
            found.append(Culprit(replays.cuts.moving[suspect] + at(suspect), evidence))
    return found


def _in_turns(calls: list[Applied]) -> list[Applied]:
    """Each Function's first call, then each one's second, and so on."""
    by_function = defaultdict(list)
    for each in calls:
        by_function[each.identity].append(each)
    numbered = [(n, each) for own in by_function.values() for n, each in enumerate(own)]
    return [each for _, each in sorted(numbered, key=lambda pair: pair[0])][:_MOST_CHECKED]


def _if_it_fails(call: Call, applied: Applied, checks: Sequence[str]) -> Culprit | None:
    cause = _cause_alone(call, applied.recorded, checks)
    if cause in UNDECIDED and (wide := applied.recorded.widened()):
        cause = _cause_alone(call, wide, checks)
    return _failed_alone(applied, checks) if cause in WRONG else None


def _failed_alone(applied: Applied, checks: Sequence[str]) -> Culprit:
    label = "the jvp beside " * (checks == ["forward_ad"]) + applied.identity.label
    return Culprit(label, "It also fails alone, on the tensors that it got.")


def _cause_alone(call: Call, recorded: Recorded, checks: Sequence[str]) -> str | None:
    settings = with_short_sweeps(call.settings, "the search for a culprit")
    try:
        with recorded.as_it_ran() as request, ExitStack() as cleanup:
            if isinstance(call.binding, GradientBinding):
                bind = partial(GradientBinding, grad_outputs=None, with_gaps=False)
                request = request._replace(bind=bind)
            alone = Call(request, settings, call.usable | {"backward_ad"}, cleanup)
            for check in filter(recorded.allows, checks):
                load(check)(alone)
    except Exception as error:
        if is_interruption(error):
            raise
        return getattr(error, "cause", None)
    return None
