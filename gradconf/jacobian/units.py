"""For each output, the size of the smallest fault that probes must rule out."""

from math import sqrt
from typing import NamedTuple

from torch import Tensor

from gradconf.function.space import largest
from gradconf.jacobian.tolerance import SCALED, UNFELT, Tolerance, still_atol, typical_entry
from gradconf.oracles.differences import Differences, for_rows

_PROVABLE = 1e4  # times the rounding of a slope, a fault is ruled out by three probes
_ALIKE = 4  # outputs whose faults are within this factor are all held to the least


class Units(NamedTuple):
    least: float
    emphasis: Tensor | None  # for each row, `least` over its own unit; `None` if all are alike


def units_of(
    differences: Differences, tolerance: Tolerance, slope: Tensor, columns: int, noise: float
) -> Units:
    """`noise` is the slopes' rounding, in spacings of the values.

    Under a scale of one, the fault shrinks with the scale, as far as rounding lets it. It is
    never more than the `atol` that an entry of a typical block is judged by.
    """
    subject, roundoff = differences.subject, differences.own.roundoff
    atol, outputs = tolerance.atol, subject.outputs
    if not tolerance.follows_scale:
        return Units(subject.smallest_fault(atol), None)
    faults = []
    for part in outputs.parts:
        slopes = outputs.of(part, slope)
        typical = typical_entry(sqrt(slopes.dot(slopes)), part.size, columns)
        if typical >= 1:
            faults.append(atol)
            continue
        size = largest(outputs.of(part, differences.spacing)) / roundoff
        provable = min(_PROVABLE * noise * roundoff * size * sqrt(part.size), SCALED * typical)
        fault = max(atol * typical, provable, UNFELT * size)
        faults.append(min(atol, fault) if typical else still_atol(atol, size, roundoff))
    least = min(faults)
    emphasis = None if max(faults) <= _ALIKE * least else least / for_rows(outputs, faults)
    return Units(subject.smallest_fault(least), emphasis)
