"""Finding what is to blame for a wrong gradient, and confirming it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from math import isfinite
from typing import NamedTuple

from gradconf.call import Call
from gradconf.checks import load
from gradconf.config.fields import Layer, resolve
from gradconf.culprit.functions import Applied, Functions
from gradconf.culprit.nans import origin_of_nan
from gradconf.culprit.replays import Replays
from gradconf.culprit.tap import at
from gradconf.culprit.witness import Witness, witness_of
from gradconf.custom.identity import Identity
from gradconf.custom.recorded import Recorded
from gradconf.failure import CheckFailed
from gradconf.function.gradient_binding import GradientBinding
from gradconf.function.interruptions import is_interruption

MOST_NAMED = 3
_MOST_CHECKED = 12  # calls that are checked alone
_MOST_PASSES = 2**11  # of a full Jacobian in such a check: a fault that has shown needs none


class Culprit(NamedTuple):
    label: str
    evidence: str


def find_culprits(call: Call, error: CheckFailed, checks: Sequence[str]) -> list[Culprit]:
    """`checks` are those under which a faulty Function would fail alone."""
    witness = witness_of(call, error) if "backward_ad" in checks else None
    if witness is not None and not isfinite(witness.analytical):
        origin = origin_of_nan(witness)
        return [Culprit(origin, "The gradient is finite until it gets there.")] if origin else []
    functions = Functions()
    # At second order, the gradients that a call passes on are not those of the witness.
    if witness is not None and not isinstance(call.binding, GradientBinding):
        witness.by_autograd(functions)
        witness.by_differences(functions)
        return _confirmed(witness, functions, checks)
    if witness is not None and (found := _confirmed(witness, Functions(), checks)):
        return found
    with functions.on(call.binding):
        results = call.subject.run(call.binding.tensors)
    call.subject.gradient_at(call.binding.tensors, results, call.cotangents())
    reached = [each for each in functions.calls.values() if each.given]
    return _first_to_fail(call, _in_turns(reached), checks)


def _confirmed(witness: Witness, functions: Functions, checks: Sequence[str]) -> list[Culprit]:
    calls = sorted(functions.calls.values(), key=lambda each: -abs(each.share(witness.step)))
    replays, found = Replays(witness, functions), []
    for suspect in replays.guilty()[:MOST_NAMED]:
        if isinstance(suspect, Identity):
            own = [each for each in calls if each.identity == suspect]
            found += _first_to_fail(witness.call, own[:1], checks)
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


def _first_to_fail(call: Call, calls: Iterable[Applied], checks: Sequence[str]) -> list[Culprit]:
    for each in calls:
        cause = _cause_alone(call, each.recorded, checks)
        if cause in ("precision", "too_large") and (wide := each.recorded.widened()):
            cause = _cause_alone(call, wide, checks)
        if cause in ("wrong_gradient", "wrong_output"):
            label = each.identity.label
            if checks == ["forward_ad"]:
                label = f"the jvp beside {label}"
            return [Culprit(label, "It also fails alone, on the tensors that it got.")]
    return []


def _cause_alone(call: Call, recorded: Recorded, checks: Sequence[str]) -> str | None:
    limits = {"max_passes": min(_MOST_PASSES, call.settings.max_passes), "use_probes": True}
    settings = resolve((*call.settings.layers, Layer(limits, "the search for a culprit")))
    try:
        with recorded.as_it_ran() as request, ExitStack() as cleanup:
            if isinstance(call.binding, GradientBinding):
                bind = partial(GradientBinding, grad_outputs=None, with_gaps=False)
                request = request._replace(bind=bind)
            alone = Call(request, settings, call.usable | {"backward_ad"}, cleanup)
            for check in checks:
                load(check)(alone)
    except Exception as error:
        if is_interruption(error):
            raise
        return getattr(error, "cause", None)
    return None
