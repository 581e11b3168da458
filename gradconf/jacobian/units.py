"""For each output, the size of the smallest fault that probes must rule out."""

from math import sqrt
from statistics import median_high
from typing import NamedTuple

from torch import Tensor

from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import value_of
from gradconf.jacobian.tolerance import SCALED, UNFELT, Tolerance, still_atol, typical_entry
from gradconf.oracles.differences import Differences, for_rows

_PROVABLE = 1e4  # times the rounding of a slope, a fault is ruled out by three probes
_WEAKEST = 0.01  # at this share the faults that are ruled out come within a hundred of FAINT
_ALIKE = 4  # outputs whose faults are within this factor are all held to the least


class Units(NamedTuple):
    least: float
    emphasis: Tensor | None  # for each row, `least` over its own unit; `None` if all are alike


class Scale:
    """Learns the size of the entries from the slopes of one probe after another."""

    def __init__(self, differences: Differences, tolerance: Tolerance, columns: int) -> None:
        self._differences = differences
        self._tolerance = tolerance
        self._columns = columns
        self._norms: list[list[float]] = [[] for _ in differences.subject.outputs.parts]

    def units(self, slope: Tensor, noise: float, jacobian: Jacobian) -> Units:
        """`noise` is the slopes' rounding, in spacings of the values."""
        __tracebackhide__ = True
        subject = self._differences.subject
        if not self._tolerance.follows_scale:
            return Units(subject.smallest_fault(self._tolerance.atol), None)
        outputs, faults = subject.outputs, []
        for output, (part, norms) in enumerate(zip(outputs.parts, self._norms, strict=True)):
            slopes = outputs.of(part, slope)
            norms.append(sqrt(slopes.dot(slopes)))
            # A loss has one slope, often small by chance. One that met a jump is far too large.
            norm = median_high(norms) if len(norms) > 2 else min(max(norms), _ALIKE * norms[-1])
            typical = typical_entry(norm, part.size, self._columns)
            faults.append(self._fault(output, typical, noise * sqrt(part.size), jacobian))
        least = min(faults)
        emphasis = None if max(faults) <= _ALIKE * least else least / for_rows(outputs, faults)
        return Units(subject.smallest_fault(least), emphasis)

    def _fault(self, output: int, typical: float, noise: float, jacobian: Jacobian) -> float:
        """It shrinks with the scale, and further with the share of the weakest input in the
        gradient, as far as rounding lets it.
        """
        __tracebackhide__ = True
        differences, atol = self._differences, self._tolerance.atol
        if SCALED * _WEAKEST * typical >= atol:
            return atol
        share = max(_WEAKEST, jacobian.weakest_share)
        if SCALED * share * typical >= atol:
            return atol
        size, roundoff = value_of(differences, output), differences.own.roundoff
        if not typical:
            return still_atol(atol, size, roundoff)
        provable = _PROVABLE * noise * roundoff * size * differences.input_size
        return min(
            atol, max(SCALED * share * typical, min(provable, SCALED * typical), UNFELT * size)
        )
