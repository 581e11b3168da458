"""The verdict on single entries of the Jacobian: one difference first, then ladders of steps."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import DEFAULTS
from gradconf.function.space import largest
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import FAINT, OWN_ROUNDING, Size, Tolerance
from gradconf.jacobian.verdict import Entry, Shown, Verdict
from gradconf.oracles.ladder import (
    RUNG,
    Measured,
    fixed_aim,
    keeps_its_slope,
    measure,
    over_the_stairs,
    stair_width,
)
from gradconf.oracles.line import Line
from gradconf.oracles.precision import MARGIN, TORCH_STEP
from gradconf.oracles.stencils import BOTH_SIDES, ONE_SIDE, Estimate

_MOST_ROWS = 2**15  # in one ladder, to bound memory
_AIM = 1 / 16  # of what is allowed: the error at which an entry's ladder stops
_MOST_ACCUSED = (
    8  # rows of one input that are examined in turn; each may take a hundred evaluations
)
_EXCUSED = 16  # widths of a corner: several kinks that meet there may leave autograd so far off
_OTHER_STEPS = (0.71875, 0.546875)  # of few bits, to add exactly, but far from a power of two


class _Doubt(NamedTuple):
    """Rows of one output, and the one or two columns of one input element."""

    rows: Tensor
    columns: range
    analytical: Tensor
    size: Size
    atol: float


class Judge:
    def __init__(self, jacobian: Jacobian, tolerance: Tolerance, sizes: Sizes) -> None:
        self._jacobian = jacobian
        self._differences = jacobian.differences
        self._subject = jacobian.subject
        self._tolerance = tolerance
        self._sizes = sizes
        self._lines: dict[tuple[int, int], Line] = {}
        self._rows: Tensor | None = None  # that the lines are for
        self.used_noise = False  # some entry passed only because its error was allowed for

    def entry(self, row: int, column: int) -> Verdict | None:
        __tracebackhide__ = True
        subject = self._subject
        rows, columns = subject.outputs.place(row).positions, subject.inputs.place(column).positions
        return next(self.failures(rows, columns, self._jacobian.entries(rows, columns)), None)

    def failures(self, rows: range, columns: range, analytical: Tensor) -> Iterator[Verdict]:
        """At most one for each output and each element in `columns`, which lie in one input."""
        __tracebackhide__ = True
        inputs, outputs = self._subject.inputs, self._subject.outputs
        numerical = self._at_one_step(rows, columns)
        # Every block is allowed this much, whatever its size turns out to be.
        least = min(self._tolerance.atol, FAINT * largest(analytical))
        is_plain = len(outputs.parts) == 1 and self._differences.inner is None
        if numerical is not None and is_plain and largest(analytical - numerical) <= least / 2:
            return  # the usual case, in a few operations
        width = len(inputs.place(columns.start).positions)
        for output, part in enumerate(outputs.parts):
            span = range(max(rows.start, part.start), min(rows.stop, part.stop))
            if not span:
                continue
            numbers = torch.arange(span.start, span.stop, device=analytical.device)
            own = slice(span.start - rows.start, span.stop - rows.start)
            given, found = analytical[own], None if numerical is None else numerical[own]
            least = min(self._tolerance.atol, FAINT * largest(given))
            if found is not None and self._match(given, found, numbers, width, least).all():
                continue
            size = self._sizes.of(output, inputs.part_at(columns.start))
            atol = self._tolerance.atol_for(size, self._differences.own.roundoff)
            doubted = torch.ones_like(given, dtype=torch.bool)
            if found is not None:
                doubted = ~self._match(given, found, numbers, width, atol)
            for first in doubted.any(0).view(-1, width).any(1).nonzero()[:, 0].mul(width).tolist():
                element = slice(first, first + width)
                for chunk in numbers[doubted[:, element].any(1)].split(_MOST_ROWS):
                    whole = torch.cat([chunk, outputs.partners[chunk]]).unique()
                    self._lines, self._rows = {}, whole
                    block = given[whole - span.start, element]
                    if verdict := self._settle(_Doubt(whole, columns[element], block, size, atol)):
                        yield verdict
                        break

    def expected(self, input: int) -> tuple[Tensor, Tensor]:
        """An input's columns by central differences in float64, and what each entry is allowed."""
        __tracebackhide__ = True
        subject, part = self._subject, self._subject.inputs.parts[input]
        slopes = self._at_one_step(range(subject.outputs.size), range(part.start, part.stop))
        assert slopes is not None
        allowed = slopes.abs()
        for output, own in enumerate(subject.outputs.parts):
            size = self._sizes.of(output, input)
            atol = self._tolerance.atol_for(size, self._differences.own.roundoff)
            allowed[own.start : own.stop] = self._tolerance.allowed(
                allowed[own.start : own.stop], atol
            )
        return slopes, allowed.mul_(subject.smallest_fault(1))

    def _at_one_step(self, rows: range, columns: range) -> Tensor | None:
        """Central differences, where one step can be trusted: in float64, or at a set eps."""
        __tracebackhide__ = True
        differences = self._differences
        if not differences.own.is_double and differences.eps is None:
            return None
        step = differences.eps or differences.own.first_reach
        cramped = differences.room.cramped(step, columns)
        slopes = [
            differences.central(each, TORCH_STEP if cramped is not None and cramped[each] else step)
            for each in columns
        ]
        if differences.inner is not None and differences.eps is None:
            return None
        return torch.stack(slopes, dim=1).narrow(0, rows.start, len(rows))

    def _match(self, given: Tensor, found: Tensor, rows: Tensor, width: int, atol: float) -> Tensor:
        """Torch's test, unless a rounded term may have stood still during its step."""
        modulus, differences = self._jacobian.modulus, self._differences
        allowed = self._tolerance.allowed(modulus(found, rows, width), atol)
        matches = modulus(given - found, rows, width) <= allowed
        if differences.inner is not None:
            matches &= (
                differences.inner.noise[rows, None] / (2 * (differences.eps or TORCH_STEP))
                <= allowed
            )
        return matches

    def _settle(self, doubt: _Doubt) -> Verdict | None:
        __tracebackhide__ = True
        slopes, _ = self._slopes(doubt, 0 if self._is_roomy(doubt) else None)
        open_ = ~self._agrees(doubt, slopes)
        if not open_.any():
            return None
        sides = [self._slopes(doubt, side) for side in (0, -1, 1)]
        # A side that has not come to its first jump yet shows only the slope of one stair.
        stairs = sides[0].on_stairs | sides[1].on_stairs | sides[2].on_stairs
        both, left, right = (
            found._replace(error=found.error.masked_fill(stairs & ~own, inf))
            for found, own in sides
        )
        has_jumps, best = bool(stairs.any()), both.or_better(left).or_better(right)
        allowed = self._allowed(doubt, best)
        # A corner excuses a gradient only as far as it is itself wide.
        narrowest = allowed.maximum(self._distance(doubt, best).nan_to_num_(posinf=0) / _EXCUSED)
        corner = (left.slope - right.slope).abs() > MARGIN * (left.error + right.error) + narrowest
        kink = (
            corner | self._breaks(doubt, -1, left, allowed) | self._breaks(doubt, 1, right, allowed)
        )
        kink = self._size(doubt, kink.double()) > 0
        open_ &= ~self._agrees(
            doubt, self._central(doubt).where(kink, best) if kink.any() else best
        )
        wrong = open_ & ~kink & self._differs(doubt, best)
        distance = self._distance(doubt, best)
        for _ in range(_MOST_ACCUSED):
            if not wrong.any():
                break
            row = int(distance.masked_fill(~wrong, -1).argmax()) // len(doubt.columns)
            self._confirm(doubt, best, row, [both, left, right])
            has_jumps |= self._restate(doubt, best, row)
            open_ &= ~self._agrees(doubt, best) | kink
            wrong &= self._differs(doubt, best)
            if wrong[row].any():
                width = self._stair_width(doubt, best, row)
                if not width >= TORCH_STEP:
                    wrong[torch.arange(len(wrong), device=wrong.device) != row] = False
                    return self._verdict(Shown.WRONG, doubt, wrong, distance, best, left, right)
                wrong[row], has_jumps = False, True
                open_[row] &= width < self._differences.precision.stair
        distance = self._distance(doubt, best)
        if open_.any() and not has_jumps:
            open_ &= ~self._passes_in_torch(doubt)
        if (open_ & kink).any() and not has_jumps:
            return self._verdict(Shown.KINK, doubt, open_ & kink, distance, best, left, right)
        far = open_ & (distance > allowed + MARGIN * self._size(doubt, best.error))
        for shown, among in ((Shown.DISPUTED, far), (Shown.IMPRECISE, open_)):
            if among.any():
                return self._verdict(shown, doubt, among, distance, best, left, right)
        return None

    def _is_roomy(self, doubt: _Doubt) -> bool:
        wanted = min(RUNG * self._differences.first_reach, self._differences.eps or inf) / 2
        return all(self._line(column, 0).widest > wanted for column in doubt.columns)

    def _line(self, column: int, side: int) -> Line:
        """Along one input: to the left or right for a side of -1 or 1, and to both for zero."""
        if (column, side) not in self._lines:
            differences = self._differences
            direction = self._subject.inputs.unit(column).mul_(self._scale(column) * (side or 1))
            stencil = ONE_SIDE if side else BOTH_SIDES
            self._lines[column, side] = Line(differences, direction, stencil, only=self._rows)
        return self._lines[column, side]

    def _scale(self, column: int) -> float:
        return float(self._differences.room.scales[column])

    def _slopes(self, doubt: _Doubt, side: int | None) -> Measured:
        """`None` stands for the side with more room."""
        __tracebackhide__ = True
        slopes, errors, on_stairs = [], [], []
        for column in doubt.columns:
            own = int(self._differences.room.away[column]) if side is None else side
            scale = self._scale(column)

            def aim(estimate: Estimate, scale: float = scale) -> Tensor:
                magnitude = (estimate.slope.abs() - MARGIN * estimate.error).clamp_(min=0) / scale
                return self._tolerance.allowed(magnitude.nan_to_num_(0), doubt.atol) * _AIM * scale

            (slope, error), jumps = measure(self._line(column, own), aim, doubt.rows)
            slopes.append(slope / (scale * (own or 1)))
            errors.append(error / scale)
            on_stairs.append(jumps)
        return Measured(
            Estimate(torch.stack(slopes, 1), torch.stack(errors, 1)), torch.stack(on_stairs, 1)
        )

    def _central(self, doubt: _Doubt) -> Estimate:
        __tracebackhide__ = True
        found = [self._line(column, 0).central(doubt.rows) for column in doubt.columns]
        scales = found[0].slope.new_tensor([self._scale(column) for column in doubt.columns])
        return Estimate(*(torch.stack(each, 1) / scales for each in zip(*found, strict=True)))

    def _stair_width(self, doubt: _Doubt, best: Estimate, row: int) -> float:
        """Over what length around the input the function has autograd's slope after all."""
        __tracebackhide__ = True
        distance = (doubt.analytical[row] - best.slope[row]).abs()
        offset = int(distance.argmax())
        if not 0 < distance[offset] < inf:
            return 0.0
        column, allowed = doubt.columns[offset], self._allowed(doubt, best)
        slopes = float(doubt.analytical[row, offset]), float(best.slope[row, offset])
        scale, width = self._scale(column), 0.0
        for side in (-1, 1):
            given = (*(each * scale * side for each in slopes), float(allowed[row, offset]) * scale)
            width += scale * stair_width(self._line(column, side), doubt.rows[row, None], *given)
        return width

    def _breaks(self, doubt: _Doubt, side: int, slopes: Estimate, allowed: Tensor) -> Tensor:
        unresolved = ~(slopes.error <= allowed)
        if not unresolved.any():
            return unresolved
        found = [self._line(column, side).breaks(doubt.rows) for column in doubt.columns]
        return unresolved & torch.stack(found, 1)

    def _confirm(self, doubt: _Doubt, best: Estimate, row: int, sides: list[Estimate]) -> None:
        """Measure a row again at other steps, and keep the slope that is nearest to autograd's.

        Among many noisy windows one has a small misfit by chance, and it is that one that accuses.
        """
        __tracebackhide__ = True
        for offset, column in enumerate(doubt.columns):
            side = min(
                (0, -1, 1), key=lambda side: float(sides[(0, 2, 1)[side]].error[row, offset])
            )
            given, line = float(doubt.analytical[row, offset]), self._line(column, side)
            distance = abs(given - float(best.slope[row, offset]))
            others = [
                Line(self._differences, n * line.direction, line.stencil, only=doubt.rows)
                for n in _OTHER_STEPS
            ]
            # Stairs in step with the nodes look clean too, but not at other steps.
            lines = (*(self._line(column, each) for each in (0, -1, 1)), others[0])
            errors = (float(each.window(each.first, doubt.rows[row, None]).error) for each in lines)
            if distance == inf or all(e / self._scale(column) < distance * _AIM**3 for e in errors):
                continue
            for share, other in zip(_OTHER_STEPS, others, strict=True):
                scale = share * self._scale(column) * (side or 1)
                slope, error = map(
                    float, measure(other, fixed_aim(0), doubt.rows[row, None]).estimate
                )
                if abs(given - slope / scale) - MARGIN * error / abs(scale) < distance / 2:
                    best.slope[row, offset] = slope / scale
                    best.error[row, offset] = error / abs(scale)
                elif (apart := abs(slope / scale - float(best.slope[row, offset]))) > distance / 2:
                    best.error[row, offset] = apart  # a third slope confirms nothing

    def _restate(self, doubt: _Doubt, best: Estimate, row: int) -> bool:
        """Before an accusation, look for a staircase. Returns whether that changed `best`."""
        __tracebackhide__ = True
        changed = False
        for offset, column in enumerate(doubt.columns):
            side = int(self._differences.room.away[column])
            lines = {own: self._line(column, own) for own in (0, side)}
            for own, line in lines.items():
                scale = self._scale(column) * (own or 1)
                near = Estimate(
                    best.slope[row, offset, None] * scale,
                    best.error[row, offset, None] * abs(scale),
                )
                distance = float(self._distance(doubt, best)[row, offset]) * abs(scale)
                is_widest = line.widest == lines[side].widest
                if is_widest and keeps_its_slope(line, doubt.rows[row, None], near, distance):
                    break
                if found := over_the_stairs(line, doubt.rows[row, None], near, distance):
                    best.slope[row, offset] = found.slope[0] / scale
                    best.error[row, offset] = found.error[0] / abs(scale)
                    changed = True
                    break
        return changed

    def _size(self, doubt: _Doubt, block: Tensor) -> Tensor:
        return self._jacobian.modulus(block, doubt.rows, len(doubt.columns))

    def _distance(self, doubt: _Doubt, slopes: Estimate) -> Tensor:
        return self._size(doubt, doubt.analytical - slopes.slope).nan_to_num_(inf, inf)

    def _allowed(self, doubt: _Doubt, slopes: Estimate) -> Tensor:
        return self._tolerance.allowed(self._size(doubt, slopes.slope), doubt.atol)

    def _agrees(self, doubt: _Doubt, slopes: Estimate) -> Tensor:
        error, magnitude = self._size(doubt, slopes.error), self._size(doubt, slopes.slope)
        distance = self._distance(doubt, slopes)
        agrees = torch.maximum(distance, error) <= self._tolerance.allowed(magnitude, doubt.atol)
        if agrees.all():
            return agrees
        if self._tolerance.is_tight:  # no rounding can meet atol=0, but an exact zero does
            agrees |= (distance == 0) & (error <= DEFAULTS["atol"])
        excused = self._tolerance.excuses(distance, error, magnitude, doubt.size, self._differences)
        self.used_noise |= bool((excused & (error > self._tolerance.torchs(magnitude))).any())
        return agrees | excused

    def _differs(self, doubt: _Doubt, slopes: Estimate) -> Tensor:
        """Beyond doubt: by more than the tolerance, the noise, and autograd's own rounding."""
        own, grain, size = self._differences.own, self._differences.precision, doubt.size
        limit = self._allowed(doubt, slopes) + MARGIN * self._size(doubt, slopes.error)
        if not grain.is_double:
            # Where nothing moves, large terms may have cancelled exactly, but not in the gradient.
            residue = 10 * OWN_ROUNDING * own.roundoff * (size.typical or 1)
            is_still = self._size(doubt, slopes.slope) <= self._size(doubt, slopes.error)
            steepest, noise = (each[:, None] for each in self._sizes.of_rows(doubt.rows))
            limit += MARGIN * grain.roundoff * steepest
            limit += (residue + noise) * is_still
        return (limit < inf) & (self._distance(doubt, slopes) > limit)

    def _passes_in_torch(self, doubt: _Doubt) -> Tensor:
        """What is not confirmed to be wrong passes if it passes torch's own test."""
        __tracebackhide__ = True
        differences = self._differences
        if not differences.own.is_double and differences.eps is None:
            return torch.zeros_like(doubt.analytical, dtype=torch.bool)
        step = differences.eps or TORCH_STEP
        found = torch.stack([differences.central(c, step)[doubt.rows] for c in doubt.columns], 1)
        atol = self._tolerance.atol if differences.precision.is_double else doubt.atol
        return self._match(doubt.analytical, found, doubt.rows, len(doubt.columns), atol)

    def _verdict(
        self,
        shown: Shown,
        doubt: _Doubt,
        among: Tensor,
        distance: Tensor,
        best: Estimate,
        *sides: Estimate,
    ) -> Verdict:
        row, offset = divmod(int(distance.masked_fill(~among, -1).argmax()), len(doubt.columns))
        position = int(doubt.rows[row])
        cells = self._jacobian.cells(position, doubt.columns[offset])

        def values(block: Tensor) -> list[float]:
            return [float(block[row + r - position, c - doubt.columns.start]) for r, c in cells]

        error = float(self._size(doubt, best.error)[row, offset])
        allowed = float(self._allowed(doubt, best)[row, offset])
        left, right = (values(each.slope.where(each.error < inf, torch.nan)) for each in sides)
        given, found = values(doubt.analytical), values(best.slope)
        return Verdict(shown, Entry(cells, given, found, error, allowed, doubt.atol, left, right))
