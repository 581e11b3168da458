"""How large the entries of the Jacobian are, as far as finite differences show."""

from math import inf, sqrt

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.space import Space, largest, nonzeros
from gradconf.jacobian.tolerance import FAINT, OWN_ROUNDING, Size, Tolerance, typical_entry
from gradconf.oracles.differences import Differences, for_rows
from gradconf.oracles.ladder import Aim, measure
from gradconf.oracles.line import EVERY_ROW, Line
from gradconf.oracles.stencils import ONE_SIDE, Estimate

_DOUBLE_ROUNDOFF = torch.finfo(torch.float64).eps
_ROUGHLY = 0.01  # the relative error that is enough for a size
_CLEAR = 10  # a slope tells the Jacobian's size once it is this many times its error
_MOST, _SAMPLE = 0.9, 1000  # poles are nearer than a tenth of the way in a tenth of the rows
_FEW_ROWS = 8  # with fewer, one direction gives a size that is a tenth too small too often


class Sizes:
    """Measured when an entry is first in doubt, for the block of its output and its input."""

    def __init__(self, differences: Differences, tolerance: Tolerance) -> None:
        self.tolerance = tolerance
        self._differences = differences
        self._draws = Draws(differences.subject.inputs.device, stream=6)
        self._lines: list[Estimate] = []  # along all inputs: the clear slopes, and all errors
        self._known: dict[range, list[list[tuple[float, float]]]] = {}  # for each direction

    def of(self, output: int, input: int) -> Size:
        __tracebackhide__ = True
        subject = self._differences.subject
        part = subject.inputs.parts[input]
        typical, _ = self._measured(range(part.start, part.stop))[output]
        overall, most = self._measured(range(subject.inputs.size))[output]
        # Autograd's terms may be as large as any output's derivatives, and leave their rounding.
        most = max(most, self.largest() * OWN_ROUNDING * _DOUBLE_ROUNDOFF / FAINT)
        return Size(typical or overall, most, value_of(self._differences, output))

    def loosest_atol(self) -> float:
        """For a sum over all outputs. One that stands still leaves its rounding in it."""
        __tracebackhide__ = True
        differences, found = self._differences, []
        for output, measured in enumerate(self._measured(range(differences.subject.inputs.size))):
            size, roundoff = (
                Size(*measured, value_of(differences, output)),
                differences.own.roundoff,
            )
            residue = 0 if size.typical else roundoff * size.value
            found.append(max(self.tolerance.atol_for(size, roundoff), residue))
        return max(found)

    def of_rows(self, rows: Tensor) -> Estimate:
        """Each row's steepest slope, and its least error, along dense directions."""
        __tracebackhide__ = True
        self._measured(range(self._differences.subject.inputs.size))
        slopes, errors = map(torch.stack, zip(*(e.of(rows) for e in self._lines), strict=True))
        return Estimate(slopes.abs_().amax(0), errors.amin(0).nan_to_num_(0, 0))

    def has_a_still_output(self) -> bool:
        __tracebackhide__ = True
        every = range(self._differences.subject.inputs.size)
        return not all(typical for typical, _ in self._measured(every))

    def largest(self) -> float:
        """The steepest slope that stands clear of its error, or zero."""
        __tracebackhide__ = True
        every = range(self._differences.subject.inputs.size)
        return max(steepest for _, steepest in self._measured(every))

    def learn(self, columns: range, line: Line, estimate: Estimate) -> None:
        """From a direction that moves all of these inputs, whoever has measured it."""
        differences, outputs = self._differences, self._differences.subject.outputs
        if not self._wants(columns):
            return
        slopes = clear_slopes(differences, estimate)
        slopes *= sqrt(len(columns)) / float(line.direction.norm())
        if len(columns) == differences.subject.inputs.size:
            self._lines.append(Estimate(slopes, estimate.error))
        found = []
        for part in outputs.parts:
            own = outputs.of(part, slopes)
            norm = _typical(own) * sqrt(nonzeros(own))
            found.append((typical_entry(norm, part.size, len(columns)), largest(own)))
        self._known.setdefault(columns, []).append(found)

    def _wants(self, columns: range) -> bool:
        has_few_rows = (
            min(part.size for part in self._differences.subject.outputs.parts) < _FEW_ROWS
        )
        return len(self._known.get(columns, ())) <= has_few_rows

    def _measured(self, columns: range) -> list[tuple[float, float]]:
        """For each output, a typical entry and the largest slope."""
        __tracebackhide__ = True
        differences = self._differences
        while self._wants(columns):
            direction = self._draws.direction(differences.subject.inputs, columns)
            direction = direction * differences.room.scales
            line = Line.roomiest(differences, direction, differences.precision.dense_reach)
            found = measure(line, aiming(differences, _ROUGHLY)).estimate
            self.learn(columns, line, past_a_kink(line, found))
        return list(map(max, zip(*self._known[columns], strict=True)))


def beyond_rounding(differences: Differences, errors: Tensor) -> Tensor:
    """The rows whose error along a dense direction comes from a kink or a jump."""
    return errors > OWN_ROUNDING / differences.precision.dense_reach * differences.largest_spacing


def past_a_kink(line: Line, estimate: Estimate) -> Estimate:
    """From one side, if more than rounding blurs all slopes of an output. It is not constant."""
    __tracebackhide__ = True
    differences, outputs = line.differences, line.differences.subject.outputs
    is_rough = beyond_rounding(differences, estimate.error)
    if line.stencil is ONE_SIDE or not is_rough.any():
        return estimate
    clear = clear_slopes(differences, estimate)
    if all(outputs.of(p, clear).any() or not outputs.of(p, is_rough).any() for p in outputs.parts):
        return estimate
    ahead = Line(differences, line.direction, ONE_SIDE)
    return estimate.or_better(ahead.window(ahead.first, EVERY_ROW))


def value_of(differences: Differences, output: int) -> float:
    """The slope at which an output would change by all its size over the size of the inputs."""
    outputs = differences.subject.outputs
    spacing = largest(outputs.of(outputs.parts[output], differences.spacing))
    return spacing / differences.own.roundoff / differences.input_size


def clear_slopes(differences: Differences, estimate: Estimate) -> Tensor:
    """The slopes, with zeros for those that could be noise, or that their output would not feel."""
    slope, error = estimate
    least = error * _CLEAR
    torch.maximum(least, differences.largest_spacing, out=least)
    return least.lt_(slope.abs()).mul_(slope).nan_to_num_(0, 0, 0)


def typical_slopes(outputs: Space, clear: Tensor) -> list[float]:
    """For each output, the size of its `clear_slopes`."""
    return [_typical(outputs.of(part, clear)) for part in outputs.parts]


def _typical(slopes: Tensor) -> float:
    """Their root mean square, unless a few poles make that large."""
    count = nonzeros(slopes)
    mean = float(slopes.norm()) / sqrt(max(1, count))
    if mean <= 1:
        return mean
    sample = slopes[slopes.bool().nonzero()[:: 1 + count // _SAMPLE, 0]].abs_()
    return min(mean, max(1, float(sample.quantile(_MOST))))


def aiming(differences: Differences, share: float, at_most: float = inf) -> Aim:
    """For all rows: an error of this share of the row's slope, or of a typical one."""

    def aim(estimate: Estimate) -> Tensor:
        outputs, clear = differences.subject.outputs, clear_slopes(differences, estimate)
        typical = for_rows(outputs, typical_slopes(outputs, clear))
        return torch.maximum(typical, clear.abs_(), out=clear).mul_(share).clamp_(max=at_most)

    return aim


def finest_aim(differences: Differences, tolerance: Tolerance) -> float:
    """In float64 a loud row is still held to `atol` where its entries are zero."""
    own = differences.own
    return tolerance.atol / 1000 if own.is_double else inf
