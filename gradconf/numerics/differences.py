"""Finite differences: one at a fixed step, or a ladder of steps that measures its own error."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.subject import Subject
from gradconf.numerics.tolerance import Tolerance

_CHUNK = 2**13  # rows of a ladder that are worked on at once, to bound memory


class Stencil(NamedTuple):
    step: float
    points: int = 2

    def slope(self, subject: Subject, direction: Tensor) -> tuple[Tensor, Tensor]:
        """The derivative along `direction`, and the value one step ahead."""
        step = self.step
        steps = (step, -step, 2 * step, -2 * step)[: self.points]
        ahead, behind, *far = subject.around(direction, steps)
        slope = torch.sub(ahead, behind, out=behind)
        if not far:
            return slope.mul_(0.5 / step), ahead
        return slope.sub_(far[0].sub_(far[1]), alpha=1 / 8).mul_(2 / (3 * step)), ahead


def column_at_eps(subject: Subject, position: int, eps: float) -> Tensor:
    """Torch's central difference for one input, over the step that was really taken."""
    ahead, behind = subject.around(subject.inputs.unit(position), (eps, -eps))
    at = float(subject.point[position])
    dtype = subject.inputs.parts[subject.inputs.part_at(position)].dtype.to_real()
    ends = [at + eps, at - eps]
    if dtype != torch.float64:
        ends = torch.tensor(ends, dtype=dtype).tolist()
    return ahead.sub_(behind).div_(ends[0] - ends[1] if abs(at) < inf else 2 * eps)


def scales(point: Tensor, tolerance: Tolerance) -> Tensor:
    """For each input a power of two, at least one, that keeps a small step from vanishing."""
    magnitude = point.abs().nan_to_num(0, 0, 0) / (256 if tolerance.is_double else 1)
    return magnitude.clamp(min=1).log2().floor().exp2()


class Estimate(NamedTuple):
    slope: Tensor
    error: Tensor

    def least(self) -> "Estimate":
        """Of several rungs, the best for each row."""
        error, level = self.error.min(0)
        return Estimate(self.slope.gather(0, level[None])[0], error)


class Ladder:
    """Differences along one direction at steps that grow fourfold.

    Neighbouring steps combine into a five-point central stencil: one rung. A rung's error is the
    greatest of the rounding of the values, the noise seen at this and smaller steps, and any jump
    between the one-sided slopes that curvature does not explain.
    """

    def __init__(
        self,
        subject: Subject,
        direction: Tensor,
        tolerance: Tolerance,
        rows: range | Tensor,
        down_to: float = inf,
        up_to: float = inf,
    ) -> None:
        self._roundoff = tolerance.roundoff
        powers = range(-31, -2, 2) if tolerance.is_double else range(-19, 0, 2)
        sizes = [2.0**power for power in powers]
        while sizes[0] / 4 >= down_to:
            sizes.insert(0, sizes[0] / 4)
        sizes = sizes[: 2 + max(2, sum(size <= up_to for size in sizes))]
        pick = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        self._value = subject.value[pick]
        self.steps = self._value.new_tensor(sizes)[:, None]
        self.right = self._value.new_empty((len(sizes), len(self._value)))
        self.left = torch.empty_like(self.right)
        for level, step in enumerate(sizes):
            ahead, behind = subject.around(direction, (step, -step))
            torch.sub(ahead[pick], self._value, out=self.right[level])
            torch.sub(self._value, behind[pick], out=self.left[level])
        self.right /= self.steps
        self.left /= self.steps

    def rungs(self, rows: slice = slice(None), *, mind_kinks: bool = True) -> Estimate:
        """Each rung's slopes and errors, smallest step first."""
        right, left = self.right[:, rows], self.left[:, rows]
        slope, error = self._extrapolated((right + left).div_(2), 16, rows)
        if mind_kinks:
            gap = right - left
            jump = torch.sub(gap[:-2], gap[1:-1], alpha=1 / 4).abs_()
            error = torch.maximum(error, jump).nan_to_num_(inf, inf)
        # Values that stand still at small steps and move smoothly at larger ones were rounded.
        moves = (error < slope.abs() / 100).any(0)
        error.masked_fill_((right[:-2] == 0) & (left[:-2] == 0) & moves, inf)
        return Estimate(slope, error)

    def clean_side(self, rows: slice | Tensor = slice(None)) -> Estimate:
        """One-sided rungs for rows with a kink just to the other side; useless for the rest."""
        left, right = (
            self._extrapolated(each[:, rows], 4, rows) for each in (self.left, self.right)
        )
        gap = (self.right[:4, rows] - self.left[:4, rows]).abs()
        on_left = left.error[0] < right.error[0]
        clean = Estimate(*(torch.where(on_left, *pair) for pair in zip(left, right, strict=True)))
        # Exactly at a kink both sides are clean, and exactly at a jump the gap grows.
        crossed = torch.maximum(left.error[0], right.error[0]) > 64 * clean.error[0] + 1e-9 * gap[0]
        settles = (gap[0] <= 2 * gap[1]) & (gap[1] <= 2 * gap[2]) & (gap[2] <= 2 * gap[3])
        # A clean side is straight throughout. One that rounding keeps still at first is not.
        straight = (clean.slope[:4] - clean.slope[0]).abs().amax(0) <= gap.amax(0) / 16
        clean.error.masked_fill_(~(crossed & settles & straight), inf)
        return clean

    def best(self) -> Estimate:
        """For each row, the rung with the least error, or the clean side of a very near kink."""
        starts = range(0, max(len(self._value), 1), _CHUNK)
        chunks = [self.rungs(slice(start, start + _CHUNK)).least() for start in starts]
        slope, error = (torch.cat(each) for each in zip(*chunks, strict=True))
        rows = (error > 1e-6 * (1 + slope.abs())).nonzero()[:, 0]
        for chunk in rows.split(_CHUNK):
            found = self.clean_side(chunk).least()
            better = found.error < error[chunk]
            slope[chunk[better]], error[chunk[better]] = (each[better] for each in found)
        return Estimate(slope, error)

    def _extrapolated(self, differences: Tensor, shrink: int, rows: slice | Tensor) -> Estimate:
        """Cancel the leading error, which falls by `shrink` from each step to the one below."""
        steps = self.steps[:-2]
        combined = torch.lerp(differences[1:], differences[:-1], shrink / (shrink - 1))
        slope = combined[:-1]
        noise = (slope - combined[1:]).abs_().mul_(steps).nan_to_num_(inf, inf, inf)
        noise[0] = noise[:2].amax(0)  # one sample of noise is too often small by chance
        for level in range(1, len(noise)):  # torch.cummax is ten times slower
            torch.maximum(noise[level], noise[level - 1], out=noise[level])
        rounding = slope.abs().mul_(steps).add_(self._value[rows].abs()).mul_(self._roundoff)
        return Estimate(slope, torch.maximum(noise, rounding).div_(steps).nan_to_num_(inf, inf))
