"""Ladders of steps along one input, from each side: what comes before an accusation."""

from collections.abc import Callable, Iterator
from math import inf

import torch
from torch import Tensor

from gradconf.jacobian.doubt import Doubt
from gradconf.jacobian.verdict import Shown, Verdict
from gradconf.oracles.differences import Differences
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
from gradconf.oracles.local_slopes import (
    blurs_features,
    confirmed_over_stairs,
    hangs_on_a_tie,
    is_handed_on,
)
from gradconf.oracles.precision import MARGIN, TORCH_STEP
from gradconf.oracles.stencils import BOTH_SIDES, ONE_SIDE, Estimate

_AIM = 1 / 16  # of what is allowed: the error at which an entry's ladder stops
_MOST_ACCUSED = 8  # rows of an input that are examined in turn, at up to a hundred evaluations each
_EXCUSED = 16  # widths of a corner: several kinks that meet there may leave autograd so far off
_OTHER_STEPS = (0.71875, 0.546875)  # of few bits, to add exactly, but far from a power of two


class Hearing:
    def __init__(self, differences: Differences, doubt: Doubt) -> None:
        self._differences = differences
        self._doubt = doubt
        self._lines: dict[tuple[int, int], Line] = {}

    def settle(self, passes_in_torch: Callable[[], Tensor]) -> Verdict | None:
        __tracebackhide__ = True
        doubt = self._doubt
        slopes, _ = self._slopes(0 if self._is_roomy() else None)
        open_ = ~doubt.agrees(slopes)
        if not open_.any():
            return None
        sides = [self._slopes(side) for side in (0, -1, 1)]
        # A side that has not come to its first jump yet shows only the slope of one stair.
        stairs = sides[0].on_stairs | sides[1].on_stairs | sides[2].on_stairs
        both, left, right = (
            found._replace(error=found.error.masked_fill(stairs & ~own, inf))
            for found, own in sides
        )
        has_jumps, best = bool(stairs.any()), both.or_better(left).or_better(right)
        allowed = doubt.allowed(best)
        # A corner excuses a gradient only as far as it is itself wide.
        narrowest = allowed.maximum(doubt.distance(best).nan_to_num_(posinf=0) / _EXCUSED)
        corner = (left.slope - right.slope).abs() > MARGIN * (left.error + right.error) + narrowest
        kink = corner | self._breaks(-1, left, allowed) | self._breaks(1, right, allowed)
        kink = doubt.modulus(kink.double()) > 0
        open_ &= ~doubt.agrees(self._central().where(kink, best) if kink.any() else best)
        wrong = open_ & ~kink & doubt.differs(best)
        distance = doubt.distance(best)
        for _ in range(_MOST_ACCUSED):
            if not wrong.any():
                break
            row = int(distance.masked_fill(~wrong, -1).argmax()) // len(doubt.columns)
            self._confirm(best, row, {0: both, -1: left, 1: right})
            has_jumps |= self._restate(best, row)
            open_ &= ~doubt.agrees(best) | kink
            wrong &= doubt.differs(best)
            wrong[row] &= ~doubt.may_be_a_stair(best)[row]
            if wrong[row].any() and self._is_blurred(best, row):
                wrong[row], best.error[row] = False, inf
            if wrong[row].any() and self._is_tied(best, row):
                kink[row], wrong[row] = kink[row] | wrong[row], False
            if wrong[row].any():
                width = self._stair_width(best, row)
                if not width >= TORCH_STEP:
                    wrong[torch.arange(len(wrong), device=wrong.device) != row] = False
                    return doubt.verdict(Shown.WRONG, wrong, distance, best, left, right)
                wrong[row], has_jumps = False, True
                open_[row] &= width < self._differences.precision.stair
        distance = doubt.distance(best)
        if open_.any() and not has_jumps:
            open_ &= ~passes_in_torch()
        if (open_ & kink).any() and not has_jumps:
            return doubt.verdict(Shown.KINK, open_ & kink, distance, best, left, right)
        far = open_ & (distance > allowed + MARGIN * doubt.modulus(best.error))
        for shown, among in ((Shown.DISPUTED, far), (Shown.IMPRECISE, open_)):
            if among.any():
                return doubt.verdict(shown, among, distance, best, left, right)
        return None

    def _is_roomy(self) -> bool:
        wanted = min(RUNG * self._differences.first_reach, self._differences.eps or inf) / 2
        return all(self._line(column, 0).widest > wanted for column in self._doubt.columns)

    def _line(self, column: int, side: int) -> Line:
        """Along one input: to the left or right for a side of -1 or 1, and to both for zero."""
        if (column, side) not in self._lines:
            differences = self._differences
            direction = differences.subject.inputs.unit(column).mul_(
                self._scale(column) * (side or 1)
            )
            stencil = ONE_SIDE if side else BOTH_SIDES
            self._lines[column, side] = Line(differences, direction, stencil, only=self._doubt.rows)
        return self._lines[column, side]

    def _scale(self, column: int) -> float:
        return float(self._differences.room.scales[column])

    def _slopes(self, side: int | None) -> Measured:
        """`None` stands for the side with more room."""
        __tracebackhide__ = True
        slopes, errors, on_stairs = [], [], []
        for column in self._doubt.columns:
            own = int(self._differences.room.away[column]) if side is None else side
            scale = self._scale(column)

            def aim(estimate: Estimate, scale: float = scale) -> Tensor:
                magnitude = (estimate.slope.abs() - MARGIN * estimate.error).clamp_(min=0) / scale
                allowed = self._doubt.tolerance.allowed(magnitude.nan_to_num_(0), self._doubt.atol)
                return allowed * (_AIM * scale)

            (slope, error), jumps = measure(self._line(column, own), aim, self._doubt.rows)
            slopes.append(slope / (scale * (own or 1)))
            errors.append(error / scale)
            on_stairs.append(jumps)
        return Measured(
            Estimate(torch.stack(slopes, 1), torch.stack(errors, 1)), torch.stack(on_stairs, 1)
        )

    def _central(self) -> Estimate:
        __tracebackhide__ = True
        found = [self._line(column, 0).central(self._doubt.rows) for column in self._doubt.columns]
        scales = found[0].slope.new_tensor([self._scale(column) for column in self._doubt.columns])
        return Estimate(*(torch.stack(each, 1) / scales for each in zip(*found, strict=True)))

    def _furthest(self, best: Estimate, row: int) -> tuple[int, float]:
        """Which of a row's columns autograd is furthest from, and how far."""
        distances = (self._doubt.analytical[row] - best.slope[row]).abs()
        offset = int(distances.argmax())
        return offset, float(distances[offset])

    def _stair_width(self, best: Estimate, row: int) -> float:
        """Over what length around the input the function has autograd's slope after all."""
        __tracebackhide__ = True
        offset, distance = self._furthest(best, row)
        if not 0 < distance < inf:
            return 0.0
        column, allowed = self._doubt.columns[offset], self._doubt.allowed(best)
        slopes = float(self._doubt.analytical[row, offset]), float(best.slope[row, offset])
        scale, width = self._scale(column), 0.0
        for side in (-1, 1):
            given = (*(each * scale * side for each in slopes), float(allowed[row, offset]) * scale)
            width += scale * stair_width(
                self._line(column, side), self._doubt.rows[row, None], *given
            )
        return width

    def _is_blurred(self, best: Estimate, row: int) -> bool:
        __tracebackhide__ = True
        offset, distance = self._furthest(best, row)
        column = self._doubt.columns[offset]
        side = 0 if self._is_roomy() else int(self._differences.room.away[column])
        scale = self._scale(column) * (side or 1)
        slope, claimed = (
            float(e[row, offset]) * scale for e in (best.slope, self._doubt.analytical)
        )
        line, rows = self._line(column, side), self._doubt.rows[row, None]
        if not 0 < distance < inf:
            return False
        has_faded = abs(slope) < abs(claimed) / 2
        return blurs_features(line, rows, slope, claimed) or (
            has_faded and is_handed_on(line, claimed)
        )

    def _is_tied(self, best: Estimate, row: int) -> bool:
        __tracebackhide__ = True
        offset, distance = self._furthest(best, row)
        line, rows = self._line(self._doubt.columns[offset], 0), self._doubt.rows[row, None]
        return distance < inf and hangs_on_a_tie(line, rows)

    def _breaks(self, side: int, slopes: Estimate, allowed: Tensor) -> Tensor:
        unresolved = ~(slopes.error <= allowed)
        if not unresolved.any():
            return unresolved
        found = [
            self._line(column, side).breaks(self._doubt.rows) for column in self._doubt.columns
        ]
        return unresolved & torch.stack(found, 1)

    def _confirm(self, best: Estimate, row: int, sides: dict[int, Estimate]) -> None:
        """Measure a row again at other steps, and keep the slope that is nearest to autograd's.

        Among many noisy windows one has a small misfit by chance, and it is that one that accuses.
        """
        __tracebackhide__ = True
        for offset, column in enumerate(self._doubt.columns):
            side = min(sides, key=lambda side: float(sides[side].error[row, offset]))
            given, line = float(self._doubt.analytical[row, offset]), self._line(column, side)
            distance = abs(given - float(best.slope[row, offset]))
            others = [
                Line(self._differences, n * line.direction, line.stencil, only=self._doubt.rows)
                for n in _OTHER_STEPS
            ]
            # Stairs in step with the nodes look clean too, but not at other steps.
            lines = (*(self._line(column, each) for each in (0, -1, 1)), others[0])
            errors = (
                float(each.window(each.first, self._doubt.rows[row, None]).error) for each in lines
            )
            if distance == inf or all(e / self._scale(column) < distance * _AIM**3 for e in errors):
                continue
            for share, other in zip(_OTHER_STEPS, others, strict=True):
                scale = share * self._scale(column) * (side or 1)
                slope, error = map(
                    float, measure(other, fixed_aim(0), self._doubt.rows[row, None]).estimate
                )
                if abs(given - slope / scale) - MARGIN * error / abs(scale) < distance / 2:
                    best.slope[row, offset] = slope / scale
                    best.error[row, offset] = error / abs(scale)
                elif (apart := abs(slope / scale - float(best.slope[row, offset]))) > distance / 2:
                    best.error[row, offset] = apart  # a third slope confirms nothing

    def _restate(self, best: Estimate, row: int) -> bool:
        """Before an accusation, look for a staircase. Returns whether that changed `best`."""
        __tracebackhide__ = True
        changed = False
        for offset, column in enumerate(self._doubt.columns):
            given = float(self._doubt.analytical[row, offset])
            distance = float(self._doubt.distance(best)[row, offset])
            near = Estimate(best.slope[row, offset, None], best.error[row, offset, None])
            found = list(
                self._over_stairs(column, self._doubt.rows[row, None], near, given, distance)
            )
            if found:
                nearest = min(
                    found, key=lambda e: (max(0, abs(given - e[0]) - MARGIN * e[1]), e[1])
                )
                best.slope[row, offset], best.error[row, offset] = nearest
                changed = True
        return changed

    def _over_stairs(
        self, column: int, row: Tensor, near: Estimate, claimed: float, distance: float
    ) -> Iterator[tuple[float, float]]:
        """Slopes and errors from both sides, and from the one with more room."""
        __tracebackhide__ = True
        roomy = int(self._differences.room.away[column])
        for side in (0, roomy):
            line, scale = self._line(column, side), self._scale(column) * (side or 1)
            given = (
                row,
                Estimate(near.slope * scale, near.error * abs(scale)),
                distance * abs(scale),
            )
            is_widest = line.widest == self._line(column, roomy).widest
            if is_widest and keeps_its_slope(line, *given):
                return
            estimates = over_the_stairs(line, *given)
            slopes = float(near.slope) * scale, claimed * scale
            if not estimates and 0 < abs(slopes[0] - slopes[1]) < inf:  # many jumps hide each one
                estimates = confirmed_over_stairs(line, row, *slopes)
            for found in estimates:
                yield float(found.slope) / scale, float(found.error) / abs(scale)
