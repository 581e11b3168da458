"""The function along one direction: its slope at a given reach, its jumps and its breaks."""

from collections.abc import Sequence
from itertools import pairwise
from math import floor, inf, log2

import torch
from torch import Tensor

from gradconf.function.once import once
from gradconf.oracles.differences import Differences
from gradconf.oracles.precision import MARGIN
from gradconf.oracles.stencils import BOTH_SIDES, ONE_SIDE, Estimate, Stencil

Rows = Tensor | slice
EVERY_ROW = slice(None)
_FEWEST_SPACINGS = 4  # a step of fewer spacings of its input is mostly rounding
_FINEST_AT_ZERO = 2.0**-50  # zero has no spacing; this is the finest step that one has
_KEPT_VALUES = 2**23  # of changes held for reuse; beyond it only the last window's stay
_AT_ONCE = 2**15  # rows whose fit takes 4 MB, which stay in the processor's cache
_SHEER = 64  # times its slopes, a function that rises so fast over a stretch has jumped
_GROWTH = 16  # between the steps at which a slope is seen to diverge; a root's grows fourfold


class Line:
    """`only` lists, in order, all rows that will be asked for. Then no others are kept."""

    def __init__(
        self,
        differences: Differences,
        direction: Tensor,
        stencil: Stencil,
        known: dict[float, Tensor] | None = None,
        only: Tensor | None = None,
    ) -> None:
        self.differences = differences
        self.direction = direction
        self.stencil = stencil
        self._changes = known or {}
        self._only = only

    @classmethod
    def roomiest(cls, differences: Differences, direction: Tensor, reach: float) -> "Line":
        """Fit a direction to the room, from one side only if both would cost most of its length."""
        room, reach = differences.room, min(reach, differences.eps or inf)
        both = room.fitted(direction, reach, both_ways=True)
        if both.abs().sum() * ONE_SIDE.noise_gain >= direction.abs().sum() * BOTH_SIDES.noise_gain:
            return cls(differences, both, BOTH_SIDES)
        sides = [room.fitted(each, reach, both_ways=False) for each in (direction, -direction)]
        return cls(differences, max(sides, key=lambda each: float(each.abs().sum())), ONE_SIDE)

    @once
    def widest(self) -> float:
        """The largest reach that stays in the domain."""
        differences = self.differences
        room = differences.room.reach(self.direction, both_ways=len(self.stencil.sides) == 2)
        # Fitting to a power of two may have rounded to just under it.
        reach = min(room * (1 + 2**-40), max(differences.precision.widest_reach, self._eps))
        return float(2.0 ** floor(log2(reach)))

    @once
    def first(self) -> float:
        wanted = float(2.0 ** floor(log2(self.differences.first_reach)))
        return min(self.widest, wanted)

    @once
    def finest(self) -> float:
        """The smallest step that every moved input still feels."""
        differences = self.differences
        sizes = (differences.subject.point / self.direction).abs_().nan_to_num_(0, 0, 0)
        step = _FEWEST_SPACINGS * differences.precision.roundoff * float(sizes.max())
        return min(float(2.0 ** floor(log2(step or _FINEST_AT_ZERO))), self.first / 2)

    def changes(self, steps: Sequence[float], rows: Rows) -> Tensor:
        __tracebackhide__ = True
        known, only = self._changes, self._only
        if missing := [step for step in steps if step not in known]:
            if only is None and len(known) * self.differences.subject.outputs.size > _KEPT_VALUES:
                known = self._changes = {step: known[step] for step in steps if step in known}
            found = self.differences.changes(self.direction, missing, only)
            known.update(zip(missing, found, strict=True))
        if only is not None and not isinstance(rows, slice):
            rows = EVERY_ROW if rows is only else torch.searchsorted(only, rows)
        return torch.stack([known[step][rows] for step in steps])

    def forget(self) -> None:
        self._changes = {}

    def rounding(self, rows: Rows) -> Tensor:
        """The least noise in the values of these rows."""
        spacing, inner = self.differences.spacing[rows], self.differences.inner
        return spacing if inner is None else torch.maximum(spacing, inner.noise[rows])

    def window(self, reach: float, rows: Rows) -> Estimate:
        __tracebackhide__ = True
        count = self.differences.subject.outputs.size if isinstance(rows, slice) else len(rows)
        if count <= _AT_ONCE:
            return self._window(reach, rows)
        found = Estimate(self.direction.new_empty(count), self.direction.new_empty(count))
        for start in range(0, count, _AT_ONCE):
            own = slice(start, start + _AT_ONCE)
            chunk = own if isinstance(rows, slice) else rows[own]
            found.slope[own], found.error[own] = self._window(reach, chunk)
        return found

    def glance(self, reach: float, rows: Rows) -> Estimate:
        """From two of a window's values. Its error takes all curvature for a kink."""
        other = -1 if len(self.stencil.sides) == 2 else 1 / 2
        steps = (reach, other * reach)
        far, near = self.changes(steps, rows) / self.direction.new_tensor(steps)[:, None]
        error = (far - near).abs_() * MARGIN + self.rounding(rows) * (MARGIN / reach)
        return Estimate((far + near) / 2, error.nan_to_num_(inf, inf))

    def central(self, rows: Rows) -> Estimate:
        """From both sides alone, whatever lies between: at a kink, the mean of its slopes."""
        far, near = (node * self.first for node in BOTH_SIDES.nodes[-2:-4:-1])
        changes = self.changes([far, -far, near, -near], rows)
        wide, slope = (changes[0] - changes[1]) / (2 * far), (changes[2] - changes[3]) / (2 * near)
        error = (wide - slope).abs_() + self.rounding(rows) / near
        return Estimate(slope, error.nan_to_num_(inf, inf))

    def jumps(self, near: Estimate, reach: float, tiny: float, rows: Rows, clear: float) -> Tensor:
        """What jumps add to the slope over a reach; zero where they are not `clear` times clear.

        Past a kink or along a curve the local slope changes as much as the secant does. Only
        jumps change the secant and leave the local slope, which is measured over `tiny`, alone.
        """
        roundoff = self.differences.own.roundoff
        tiny = max(tiny, self.finest, _FEWEST_SPACINGS * roundoff * reach)
        ends = self.rise(reach, rows)
        added = (ends / reach).sub_(near.slope)
        if not (added.abs() > MARGIN * near.error).any():
            return added.zero_()
        doubt = (
            (ends - self.rise(reach - tiny, rows)).div_(tiny).sub_(near.slope).abs_().mul_(clear)
        )
        noise = ends.abs_().mul_(roundoff).add_(self.rounding(rows)).div_(tiny).add_(near.error)
        return added.where(doubt.add_(noise, alpha=MARGIN) < added.abs(), 0)

    def rise(self, reach: float, rows: Rows) -> Tensor:
        """Over a reach: the mean of both sides, where the line has two."""
        ends = self.changes([side * reach for side in self.stencil.sides], rows)
        return (ends[0] - ends[1]).div_(2) if len(ends) == 2 else ends[0]

    def jump_height(self, slope: float, gap: float, reach: float, row: Tensor) -> float:
        """Of a jump that halving leads to in one row, or zero. It adds about `gap` to `slope`."""
        __tracebackhide__ = True

        def surplus(ends: tuple[float, float]) -> float:
            low, high = self.changes(ends, row)[:, 0].tolist()
            return abs(float(high - low) - slope * (ends[1] - ends[0]))

        nodes = sorted(node * reach for node in (0, *self.stencil.nodes))
        (low, high), noise = max(pairwise(nodes), key=surplus), float(self.rounding(row))
        spacing = self.differences.own.roundoff * reach  # of the steps themselves
        noise += spacing * (abs(slope) + gap)
        while high - low > _GROWTH * max(self.finest, spacing):
            middle = (low + high) / 2
            low, high = max((low, middle), (middle, high), key=surplus)
            if not (height := surplus((low, high))) > _GROWTH * noise:
                break
            if height > _SHEER * (abs(slope) + gap) * (high - low):
                return height
        return 0.0

    def breaks(self, rows: Rows) -> Tensor:
        """The rows with a jump, a pole or the end of the domain at the inputs, on this side."""
        finest = min(self.finest, self.widest / _GROWTH**2)
        changes = self.changes([finest * _GROWTH**power for power in range(3)], rows)
        ratios = changes[1:] / changes[:-1]
        # A change grows as the step does where there is a slope, and not at all past a jump.
        diverges = ((ratios > 1 - 1 / _GROWTH) & (ratios < _GROWTH / 2)).all(0)
        return ~changes[0].isfinite() | (
            diverges & (changes[0].abs() > _GROWTH * MARGIN * self.rounding(rows))
        )

    def _window(self, reach: float, rows: Rows) -> Estimate:
        __tracebackhide__ = True
        changes = self.changes([node * reach for node in self.stencil.nodes], rows)
        moved = changes[-1].abs().mul_(self.differences.own.roundoff)
        return self.stencil.fit(changes, moved.add_(self.rounding(rows)), reach)

    @property
    def _eps(self) -> float:
        return self.differences.eps or 0.0
