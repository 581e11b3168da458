"""For each output, the size of the smallest fault that probes must rule out."""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

from torch import Tensor

from gradconf.function.space import largest
from gradconf.jacobian.tolerance import SCALED, UNFELT, Tolerance, still_atol, typical_entry
from gradconf.oracles.differences import Differences, for_rows

_PROVABLE = 1e4  # times the rounding of a slope, a fault is ruled out by three probes
_WEAKEST = 0.01  # at this share the faults that are ruled out come within a hundred of FAINT
_ALIKE = 4  # outputs whose faults are within this factor are all held to the least


class Units(NamedTuple):
    least: float
    emphasis: Tensor | None  # for each row, `least` over its own unit; `None` if all are alike


def units_of(
    differences: Differences,
    tolerance: Tolerance,
    slope: Tensor,
    columns: int,
    noise: float,
    weakest: Callable[[], float],
) -> Units:
    """`noise` is the slopes' rounding, in spacings of the values.

    A fault shrinks with the scale, and further with the share of the `weakest` input in the
    gradient, as far as rounding lets it.
    """
    subject, roundoff = differences.subject, differences.own.roundoff
    atol, outputs = tolerance.atol, subject.outputs
    if not tolerance.follows_scale:
        return Units(subject.smallest_fault(atol), None)
    faults = []
    for part in outputs.parts:
        slopes = outputs.of(part, slope)
        typical = typical_entry(sqrt(slopes.dot(slopes)), part.size, columns)
        share = max(_WEAKEST, weakest()) if SCALED * _WEAKEST * typical < atol else 1
        if SCALED * share * typical >= atol:
            faults.append(atol)
            continue
        size = largest(outputs.of(part, differences.spacing)) / roundoff
        provable = min(_PROVABLE * noise * roundoff * size * sqrt(part.size), SCALED * typical)
        size /= differences.input_size
        fault = max(SCALED * share * typical, provable, UNFELT * size)
        faults.append(min(atol, fault) if typical else still_atol(atol, size, roundoff))
    least = min(faults)
    emphasis = None if max(faults) <= _ALIKE * least else least / for_rows(outputs, faults)
    return Units(subject.smallest_fault(least), emphasis)
