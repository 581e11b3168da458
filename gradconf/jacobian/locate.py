"""From a direction along which something differs, down to one entry, by halving."""

from collections.abc import Callable
from math import inf, isnan

import torch
from torch import Tensor

from gradconf.jacobian.homing import ZOOM, home_in
from gradconf.jacobian.judge import Judge
from gradconf.jacobian.linearity import disagreement
from gradconf.jacobian.modes import Jacobian, Probe
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import GROSS
from gradconf.jacobian.verdict import Region, Shown, Verdict
from gradconf.oracles.ladder import fixed_aim, measure, over_the_stairs
from gradconf.oracles.line import Line
from gradconf.oracles.local_slopes import blurs_features
from gradconf.oracles.precision import MARGIN
from gradconf.oracles.stencils import BOTH_SIDES, Estimate

_CONCENTRATED = 0.75  # a half with this share of a residual holds the fault; an even split has 0.5
_SHARPNESS = 64  # a residual is measured to this part of itself, to tell which half holds it

# From the positions of some inputs: how much of what is sought they hold, and its error.
Gauge = Callable[[Tensor], tuple[float, float]]


class Search:
    def __init__(self, jacobian: Jacobian, sizes: Sizes) -> None:
        self._jacobian = jacobian
        self._differences = jacobian.differences
        self._tolerance = sizes.tolerance
        self._sizes = sizes
        self.judge = Judge(jacobian, sizes)

    def by_guessing(self, probe: Probe, rows: Tensor, line: Line) -> Verdict | None:
        """A wrong entry of a large Jacobian, if a few passes lead to one."""
        __tracebackhide__ = True
        subject = self._jacobian.subject
        if max(subject.inputs.size, subject.outputs.size) <= ZOOM:
            return None
        row = self._guess_row(probe, rows)
        column = None if row is None else self._guess_column(row, line, probe)
        found = None if row is None or column is None else self.judge.entry(row, column)
        return found if found and found.is_bug else None

    def row_of(self, probe: Probe, rows: Tensor) -> int | Verdict:
        """The row that a residual leads to, unless its halves do not add up to it."""
        __tracebackhide__ = True
        by_rows = self._jacobian.by_rows()
        if by_rows is None or len(rows) == 1:
            return int(rows[0])
        vector = by_rows.weights_of(probe, rows)
        whole = by_rows.apply(vector)
        while len(rows) > 1:
            halves = rows.chunk(2)
            vectors = [by_rows.weights_of(probe, each) for each in halves]
            shares = [by_rows.apply(vectors[0]), by_rows.apply(-vectors[1]).neg_()]
            if found := disagreement(
                by_rows, self._sizes, vector, whole, shares, len(rows), "halves"
            ):
                return found
            left = [
                abs(by_rows.difference(probe, *pair)) for pair in zip(halves, shares, strict=True)
            ]
            rows, vector, whole = (each[left[1] > left[0]] for each in (halves, vectors, shares))
        return int(rows[0])

    def in_row(self, row: int, line: Line, slope: float, error: float) -> Verdict | None:
        """Follow the difference between autograd and `slope`, and judge where it ends."""
        __tracebackhide__ = True
        along = self._jacobian.along(row)
        residual = along(line.direction) - slope
        # Crowded kinks blur into a clean false slope, which only a sharp aim sees through.
        aim = min(abs(residual) / _SHARPNESS, _SHARPNESS * error)
        # Only rounding makes entries too faint to tell apart. Jumps and kinks are followed further.
        rows = torch.tensor([row], device=line.direction.device)
        rounding = float(line.rounding(rows))
        most = _SHARPNESS * rounding / self._differences.precision.dense_reach

        def gauge(positions: Tensor) -> tuple[float, float]:
            part = _part_of(line, positions, rows)
            analytical = along(part.direction)
            if not abs(residual) < inf:  # only autograd's NaN is sought
                return (0.0 if abs(analytical) < inf else inf), 0.0
            found, noise = map(float, part.glance(line.first, rows))
            if not noise <= abs(residual) / _SHARPNESS:
                found, noise = map(float, self._measure(part, row, aim))
            return (analytical - found, min(noise, most)) if noise < inf else (0.0, 0.0)

        input, box, positions = self._narrow(line, gauge, residual)
        if len(positions) == 1:
            return self.judge.entry(row, int(positions[0]))
        return self._judge_region(row, input, box, _part_of(line, positions, rows), along)

    def at_noise(self, row: int, line: Line) -> Verdict | None:
        """Judge the input that makes a row's slope most uncertain."""
        __tracebackhide__ = True
        rows = torch.tensor([row], device=line.direction.device)
        positions = line.direction.nonzero()[:, 0]
        # At the first reach any kink nearby shows. Narrow ones keep only those at the point.
        reach = max(line.finest * _SHARPNESS**2, line.first / _SHARPNESS**2)
        while len(positions) > 1:
            halves = positions.chunk(2)
            errors = [
                _part_of(line, each, rows).glance(min(reach, line.first), rows) for each in halves
            ]
            positions = halves[int(errors[1].error > errors[0].error)]
        return self.judge.entry(row, int(positions[0])) if len(positions) else None

    def _guess_row(self, probe: Probe, rows: Tensor) -> int | None:
        __tracebackhide__ = True
        if (by_rows := self._jacobian.by_rows()) is None or len(rows) == 1:
            return int(rows[0])
        weights = probe.weights[rows].div_(probe.unit[rows]).mul_(probe.least)
        slopes = probe.estimate.slope[rows]

        def share_of(stretch: slice, factors: Tensor | None) -> float:
            __tracebackhide__ = True
            own = weights[stretch] if factors is None else factors.mul_(weights[stretch])
            gradient = by_rows.apply_once(by_rows.source.zeros().index_copy_(0, rows[stretch], own))
            return float(gradient.dot(probe.direction) - own.dot(slopes[stretch]))

        found = home_in(len(rows), share_of(slice(None), None), share_of, rows.device)
        return None if found is None else int(rows[found])

    def _guess_column(self, row: int, line: Line, probe: Probe) -> int | None:
        __tracebackhide__ = True
        along, whole = self._jacobian.along(row), line.direction
        rows = torch.tensor([row], device=whole.device)

        def share_of(stretch: slice, factors: Tensor | None) -> float:
            __tracebackhide__ = True
            direction = torch.zeros_like(whole)
            direction[stretch] = whole[stretch] if factors is None else factors.mul_(whole[stretch])
            part = Line(self._differences, direction, line.stencil, only=rows)
            return along(direction) - float(part.glance(line.first, rows).slope)

        total = along(whole) - float(probe.estimate.slope[row])
        return home_in(len(whole), total, share_of, whole.device)

    def _narrow(self, line: Line, gauge: Gauge, total: float) -> tuple[int, list[range], Tensor]:
        """Halve the inputs, then one input's dimensions, while a half stands clear of the noise."""
        __tracebackhide__ = True
        inputs, moved = self._jacobian.subject.inputs, line.direction != 0

        def second_holds_more(first: Tensor, second: Tensor) -> tuple[bool, float, float]:
            first, second = (each[moved[each]] for each in (first.flatten(), second.flatten()))
            if not len(first) or not len(second):
                return not len(first), total, 0.0
            share, error = gauge(first)
            rest = total - share if abs(total) < inf else (0.0 if share else inf)
            return (True, rest, error) if abs(rest) > abs(share) else (False, share, error)

        every, parts = torch.arange(inputs.size, device=moved.device), range(len(inputs.parts))
        while len(parts) > 1:
            halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            spans = [every[inputs.parts[h[0]].start : inputs.parts[h[-1]].stop] for h in halves]
            second, total, _ = second_holds_more(*spans)
            parts = halves[second]
        part = inputs.parts[parts[0]]
        shape = (*part.shape, 2) if part.dtype.is_complex else part.shape
        held, box = every[part.start : part.stop].view(shape), [range(length) for length in shape]
        stages = []
        for share in (_CONCENTRATED, 0):
            for dimension in range(len(shape)):
                while len(span := box[dimension]) > 1:
                    pieces = held.tensor_split([len(span) // 2], dimension)
                    second, size, error = second_holds_more(*pieces)
                    if abs(size) < share * abs(total) or abs(size) < 2 * MARGIN * error:
                        break
                    held, total = pieces[second], size
                    box[dimension] = (span[: len(span) // 2], span[len(span) // 2 :])[second]
            stages.append((box[: len(part.shape)], held[moved[held]]))
        # Short of one entry, the region that holds the whole fault says more than a piece of it.
        return parts[0], *stages[len(stages[-1][1]) == 1]

    def _judge_region(
        self, row: int, input: int, box: list[range], line: Line, along: Callable[[Tensor], float]
    ) -> Verdict | None:
        """If a sum of entries is further off than all their allowances, one of them is wrong."""
        __tracebackhide__ = True
        differences, tolerance = self._differences, self._tolerance
        reach = min(differences.precision.widest_reach, differences.eps or inf)
        direction = line.direction
        line = Line(
            differences, differences.room.fitted(direction, reach, both_ways=True), BOTH_SIDES
        )
        analytical, estimate = along(line.direction), self._measure(line, row, 0)
        rows = torch.tensor([row], device=direction.device)
        distance = abs(analytical - float(estimate.slope))
        estimates = over_the_stairs(line, rows, estimate, distance) or [estimate]
        estimate = min(estimates, key=lambda each: abs(analytical - float(each.slope)))
        slope, error = map(float, estimate)
        size = self._sizes.of(self._jacobian.subject.outputs.part_at(row), input)
        length = float(line.direction.abs().sum())
        if not size.typical and abs(slope) > MARGIN**2 * error:  # only together do they show it
            size = size._replace(typical=abs(slope) / length)
        allowed = tolerance.atol_for(size, differences.own.roundoff) * length
        allowed += max(GROSS, tolerance.rtol) * max(abs(analytical), abs(slope))
        if by_rows := self._jacobian.by_rows():
            allowed += tolerance.rtol * float(by_rows.row(row).abs().dot(line.direction.abs()))
        if isnan(slope) or not abs(analytical - slope) > allowed + MARGIN * error:
            return None
        if abs(analytical) < inf and blurs_features(line, rows, slope, analytical):
            return None
        return Verdict(Shown.WRONG, Region(row, input, box, analytical, slope, error))

    @staticmethod
    def _measure(line: Line, row: int, aim: float) -> Estimate:
        rows = torch.tensor([row], device=line.direction.device)
        return measure(line, fixed_aim(aim), rows).estimate


def _part_of(line: Line, positions: Tensor, rows: Tensor) -> Line:
    direction = torch.zeros_like(line.direction)
    direction[positions] = line.direction[positions]
    return Line(line.differences, direction, line.stencil, only=rows)
