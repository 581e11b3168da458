"""Whether a comparison could have failed: a gradient of zero would not have passed it."""

from math import inf

from gradconf.function.draws import Draws
from gradconf.function.space import largest
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import Tolerance
from gradconf.oracles.differences import Differences

_FEW = 64  # inputs that are simply tried one by one


def has_clear_entry(differences: Differences, tolerance: Tolerance, sizes: Sizes) -> bool:
    __tracebackhide__ = True
    if tolerance.rtol >= 1:
        return False
    inputs, draws = differences.subject.inputs, Draws(differences.subject.inputs.device)
    least = tolerance.atol / (1 - tolerance.rtol)
    reach = differences.first_reach

    def steepness(span: range) -> float:
        along = inputs.unit(span[0]) if len(span) == 1 else draws.direction(inputs, span)
        along = differences.room.fitted(along, reach, both_ways=True)
        return largest(differences.slope(along, (1, -1), reach).nan_to_num_(inf, inf, inf))

    whole = span = range(inputs.size)
    if tolerance.follows_scale:  # any slope that stands clear of the noise is then held to account
        if differences.precision.is_double and steepness(whole) > least:
            return True
        return sizes.largest() > 0
    # Follow the steepest half of the inputs until some entry must exceed the tolerance.
    steepest = steepness(span)
    while steepest <= least * len(span) and len(span) > 1 and steepest > 0:
        halves = (span[: len(span) // 2], span[len(span) // 2 :])
        steepest, span = max(((steepness(half), half) for half in halves), key=lambda p: p[0])
    if steepest > least * len(span):
        return True
    return len(whole) <= _FEW and any(steepness(whole[n : n + 1]) > least for n in whole)
