"""Slopes along dense directions, with a step for each row."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.once import once
from gradconf.jacobian.sizes import (
    Sizes,
    aiming,
    clear_slopes,
    finest_aim,
    past_a_kink,
    typical_slopes,
)
from gradconf.jacobian.tolerance import RESOLVED
from gradconf.oracles.differences import Differences
from gradconf.oracles.ladder import measure
from gradconf.oracles.line import EVERY_ROW, Line
from gradconf.oracles.stencils import BOTH_SIDES, ONE_SIDE, Estimate

ROUNDS = 2  # directions that must each agree: two errors that cancel in one do so by chance
_SPARED = 64  # of the dense reach, this part still leaves a ladder two rungs to climb
# Inputs for each row. In a longer sum those with fixed signs add up, and drown the others.
_MOST_TERMS = 128


class Measurements:
    """Dense directions with their slopes, which both modes use."""

    def __init__(
        self, differences: Differences, sizes: Sizes, columns: range, has_kinks: bool
    ) -> None:
        self._has_kinks = has_kinks
        self._differences = differences
        self._sizes = sizes
        self._columns = columns
        self._draws = Draws(differences.subject.inputs.device, stream=7)
        self._kept: dict[tuple[bool, int], tuple[Line, Estimate]] = {}
        self.slopes = [0.0] * len(differences.subject.outputs.parts)  # typical, for each output
        self.steepest = differences.subject.outputs.zeros()  # of each row's clear slopes

    def turns(self) -> Iterator[bool]:
        """Whether the inputs move to one side: those that are near an edge do, on their own."""
        __tracebackhide__ = True
        count = 0 if self._cramped is None else int(self._cramped.count_nonzero())
        if count < len(self._columns) and self._joint is None:
            yield False
        if count:
            yield True

    def get(self, one_sided: bool, number: int, only: Tensor | None) -> tuple[Line, Estimate]:
        __tracebackhide__ = True
        if (one_sided, number) in self._kept:
            return self._kept[one_sided, number]
        differences, joint = self._differences, self._joint
        line = joint if joint and not number else self._line(one_sided, joint is not None)
        found = line, self.along(line, only)
        if number < ROUNDS:
            telling = past_a_kink(*found)
            if self._cramped is None:
                self._sizes.learn(self._columns, line, telling)
            self._kept[one_sided, number] = found
            outputs, clear = differences.subject.outputs, clear_slopes(differences, telling)
            self.slopes = [*map(max, self.slopes, typical_slopes(outputs, clear))]
            self.steepest = self.steepest.maximum(clear.abs_())
        return found

    def clean_side(self, line: Line, only: Tensor) -> Estimate:
        """For rows with a kink just to one side of the inputs, the slope on the other."""
        __tracebackhide__ = True
        ahead, behind = (
            self.along(Line(self._differences, side * line.direction, ONE_SIDE), only)
            for side in (1, -1)
        )
        return ahead.or_better(Estimate(-behind.slope, behind.error))

    def along(self, line: Line, only: Tensor | None) -> Estimate:
        """For all rows. Those that `only` leaves out get an infinite error."""
        __tracebackhide__ = True
        differences, outputs = self._differences, self._differences.subject.outputs
        aim = aiming(
            differences, differences.precision.aim, finest_aim(differences, self._sizes.tolerance)
        )
        if only is None:
            found = measure(line, aim).estimate
        else:
            found, rows = Estimate(outputs.zeros(), outputs.zeros() + inf), only.nonzero()[:, 0]

            def aim_of_rows(estimate: Estimate) -> Tensor:
                found.slope[rows], found.error[rows] = estimate
                return aim(found)[rows]

            found.slope[rows], found.error[rows] = measure(line, aim_of_rows, rows).estimate
        line.forget()
        return Estimate(found.slope.nan_to_num_(0, 0, 0), found.error)

    def _line(self, one_sided: bool, is_joint: bool) -> Line:
        differences, grid = self._differences, self._differences.precision.grid
        direction = self._draws.direction(differences.subject.inputs, self._columns)
        if grid:
            direction = (direction / grid).round_().mul_(grid)
        direction = direction * differences.room.scales
        if (cramped := self._cramped) is not None:
            away = differences.room.to_one_side(direction, cramped)
            direction.masked_fill_(cramped, 0)
            if one_sided:
                direction = direction.add_(away) if is_joint else away
        return Line(differences, direction, ONE_SIDE if one_sided else BOTH_SIDES)

    @once
    def _joint(self) -> Line | None:
        """All inputs to one side in one turn, if the function is smooth enough for that.

        Float32's steps are so wide that nearly every input tensor would need a second turn.
        """
        __tracebackhide__ = True
        differences, cramped = self._differences, self._cramped
        if differences.own.dtype is not torch.float32 or differences.inner or cramped is None:
            return None
        rows = min(part.size for part in differences.subject.outputs.parts)
        if not cramped.count_nonzero() < len(self._columns) <= _MOST_TERMS * rows:
            return None
        line = self._line(True, True)
        first = line.window(line.first, EVERY_ROW)
        return line if (first.error <= aiming(differences, RESOLVED)(first)).all() else None

    @once
    def _cramped(self) -> Tensor | None:
        differences = self._differences
        reach = differences.precision.dense_reach
        if self._has_kinks and differences.room.least >= reach / _SPARED:
            return None  # kinks end a climb before the room does, so one turn is enough
        return differences.room.cramped(reach, self._columns)
