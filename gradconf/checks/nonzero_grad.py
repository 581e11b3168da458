"""The check could have failed: a gradient of zero would not have passed."""

from math import inf

from gradconf.call import Call
from gradconf.failure import failure
from gradconf.function.space import largest
from gradconf.numerics.differences import Stencil

_FEW = 64  # inputs that are simply tried one by one


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject, has_gradient = call.subject, call.binding.has_gradient
    if has_gradient:  # a second derivative may well be zero
        return
    if has_gradient is False or not subject.differentiable:
        why = "no output requires a gradient"
    elif not subject.inputs.size or not subject.outputs.size:
        why = "the inputs or the outputs have no elements"
    elif not _has_clear_entry(call):
        why = f"every derivative is zero within the tolerance (atol={call.tolerance.atol:g})"
    else:
        return
    raise failure(
        "vacuous",
        f"nothing was tested: {why}",
        "A gradient of zero would pass. Choose inputs at which the outputs move, or,",
        'if none exist, use gradconf.disable("nonzero_grad").',
    )


def _has_clear_entry(call: Call) -> bool:
    """Follow the steepest half of the inputs until some entry must exceed the tolerance."""
    subject, tolerance = call.subject, call.tolerance
    if tolerance.rtol >= 1:
        return False
    least = 0.0 if tolerance.follows_noise else tolerance.atol / (1 - tolerance.rtol)
    stencil = Stencil(2**-8 if tolerance.free_step else tolerance.eps)

    def steepness(span: range) -> float:
        inputs = subject.inputs
        along = inputs.unit(span[0]) if len(span) == 1 else call.draws.direction(inputs, span)
        return largest(stencil.slope(subject, along)[0].nan_to_num(inf, inf, inf))

    whole = span = range(subject.inputs.size)
    steepest = steepness(span)
    while steepest <= least * len(span) and len(span) > 1 and steepest > 0:
        halves = (span[: len(span) // 2], span[len(span) // 2 :])
        steepest, span = max(((steepness(half), half) for half in halves), key=lambda p: p[0])
    if steepest > least * len(span):
        return True
    return len(whole) <= _FEW and any(steepness(whole[n : n + 1]) > least for n in whole)
