"""A tall Jacobian whose columns are known from differences needs no backward pass for each row.

A pass with random weights on a block of rows tests that block in all columns at once. Each weight
is divided by what its row's entries are allowed, so errors within the tolerance count for little.
"""

from math import ceil, log

import torch
from torch import Tensor

from gradconf.function.draws import GRAIN, SPREAD, Draws, density
from gradconf.jacobian.bound import MISS, SHARES
from gradconf.jacobian.judge import Judge
from gradconf.jacobian.modes import ByRows
from gradconf.jacobian.verdict import Shown, Verdict

_MOST_PROBES = 16  # for one block, which meet the bound when each has a chance of a fifth
_PIECES = 4  # of a block that stays in doubt; each has half of its residual
_MOST_JUDGED = 16  # entries that one step does not confirm. Each takes dozens of evaluations.


class Blocks:
    """`slopes` and `allowed` have a row for each output, and a column for each of `columns`."""

    def __init__(
        self, jacobian: ByRows, judge: Judge, columns: Tensor, slopes: Tensor, allowed: Tensor
    ) -> None:
        self._jacobian = jacobian
        self._judge = judge
        self._columns = columns
        self._slopes = slopes
        self._allowed = allowed
        self._draws = Draws(slopes.device, stream=10, least=SPREAD)
        # An entry lies in one block of each level, whose probes may stop after each of them.
        levels = ceil(log(len(slopes) + 1, _PIECES))
        self._miss = MISS * SHARES["blocks of rows"] / (levels * _MOST_PROBES)
        self._passes = 0

    def verify(self) -> Verdict | None:
        """`None` once it is clear that the full Jacobian would cost no more."""
        __tracebackhide__ = True
        height, width = self._slopes.shape
        waiting, judged = [(range(height), torch.arange(width, device=self._slopes.device))], 0
        while waiting:
            rows, doubted = waiting.pop()
            if self._passes > height // 2:
                return None
            if len(rows) > _MOST_PROBES:
                if len(doubted := self._unproven(rows, doubted)):
                    length = ceil(len(rows) / _PIECES)
                    waiting += [
                        (rows[n : n + length], doubted) for n in range(0, len(rows), length)
                    ]
                continue
            for row in rows:
                for column in self._mismatches(row, doubted):
                    if (judged := judged + 1) > _MOST_JUDGED:
                        return None
                    if found := self._judge.entry(row, column):
                        return found if found.is_bug else None
        return Verdict(Shown.WITHIN_NOISE if self._judge.used_noise else Shown.PROVEN)

    def _unproven(self, rows: range, doubted: Tensor) -> Tensor:
        """The columns in which this block may still have a wrong entry."""
        __tracebackhide__ = True
        block = slice(rows.start, rows.stop)
        slopes, least = self._slopes[block, doubted], self._allowed[block, doubted].amin(1)
        fault, worst = float(least.min()), slopes.new_zeros(len(doubted))
        is_open = worst == 0
        most = min(_MOST_PROBES, len(rows) // _PIECES)
        for number in range(1, most + 1):
            weights = self._jacobian.source.zeros()
            weights[block] = self._draws.vector(len(rows)) * (fault / least)
            gradient = self._jacobian.apply(weights)[self._columns[doubted]]
            self._passes += 1
            residuals = (gradient - weights[block] @ slopes).abs_()
            chances = residuals.mul_(2 * density(SPREAD) / fault).add_(GRAIN)
            worst = worst.maximum(chances)
            is_open &= ~(worst**number <= self._miss)
            if not (worst[is_open] ** most <= self._miss).any():
                break
        return doubted[is_open]

    def _mismatches(self, row: int, doubted: Tensor) -> list[int]:
        __tracebackhide__ = True
        self._passes += 1
        columns = self._columns[doubted]
        distance = (self._jacobian.row(row)[columns] - self._slopes[row, doubted]).abs_()
        return columns[~(distance <= self._allowed[row, doubted])].tolist()
