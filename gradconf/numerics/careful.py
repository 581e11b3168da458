"""Probes for noisy functions: every row gets its own step, and quiet rows go apart from loud."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from torch import Tensor

from gradconf.numerics.bound import Evidence, chance
from gradconf.numerics.differences import Estimate, Ladder, scales
from gradconf.numerics.draws import Draws
from gradconf.numerics.modes import Forward, Mode
from gradconf.numerics.subject import Subject
from gradconf.numerics.tolerance import MARGIN, RESOLVED, Tolerance

_ROUNDS = 3  # directions that must each agree within their noise
_MOST_ROUNDS = 8
_GRAIN = 2.0**-12  # of a direction that is rounded to the inputs' grid


class Measured(NamedTuple):
    direction: Tensor
    estimate: Estimate


class Finding(NamedTuple):
    proven: bool  # the miss bound holds
    within_noise: bool  # no residual exceeds the noise, and that is small
    suspect: Measured | None = None  # a direction along which something differs
    rows: Tensor | None = None  # the rows, of one output, where it does


class CarefulProber:
    def __init__(self, subject: Subject, tolerance: Tolerance, columns: range) -> None:
        self._subject = subject
        self._tolerance = tolerance
        self._columns = columns
        self._draws = Draws(subject.inputs.device)
        self._scales = scales(subject.point, tolerance)
        self._fault = tolerance.smallest_fault(
            subject.inputs.is_complex or subject.outputs.is_complex
        )
        self._measured: list[Measured] = []

    def examine(self, mode: Mode) -> Finding:
        __tracebackhide__ = True
        evidence = Evidence()
        slack = 0.0 if self._tolerance.follows_noise else self._fault / 64
        seen = self._subject.outputs.zeros().bool()  # rows that some direction has resolved
        for count in range(_MOST_ROUNDS):
            measured = self._measure(count)
            worst = 0.0
            for rows, residual, noise in self._residuals(mode, measured, first=count == 0):
                if not residual <= MARGIN * noise + slack:
                    return Finding(False, False, measured, rows)
                worst = max(worst, residual)
            resolved = self._resolved(measured.estimate)
            seen |= resolved
            evidence.add(chance(worst, self._fault, _GRAIN) if resolved.all() else 1.0)
            if evidence.is_enough and self._tolerance.is_double:
                return Finding(True, True)
            if count + 1 >= _ROUNDS:
                if seen.all():
                    return Finding(False, True)
                if count and not resolved.any():
                    break
        return Finding(False, False, measured, (~seen).nonzero()[:1, 0])

    def agrees_in_norm(self, mode: Mode) -> bool:
        """Fast mode's last word: the tolerances, applied to whole groups of rows."""
        tolerance = self._tolerance
        for count in range(_ROUNDS):
            measured = self._measure(count)
            slope, error = measured.estimate
            typical = typical_slope(measured.estimate)
            if not (error <= tolerance.allowed(slope.abs() + typical)).all():
                return False
            for rows, residual, _ in self._residuals(mode, measured, first=False):
                size = (slope[rows].abs() + typical).norm()
                if not residual <= 2 * (tolerance.atol * len(rows) ** 0.5 + tolerance.rtol * size):
                    return False
        return True

    def _measure(self, count: int) -> Measured:
        if count < len(self._measured):
            return self._measured[count]
        subject, tolerance = self._subject, self._tolerance
        # On the inputs' grid even at the smallest step, so that every step is taken exactly.
        grain = _GRAIN if tolerance.is_double else 2.0**-4
        direction = self._draws.direction(subject.inputs, self._columns)
        direction = (direction / grain).round_().mul_(grain).mul_(self._scales)
        cap = tolerance.eps if "eps" in tolerance.chosen else inf
        estimate = Ladder(subject, direction, tolerance).best(cap)
        if tolerance.follows_noise:
            # Autograd rounds too. But where nothing moves at all, it must give exactly zero.
            slope, error = estimate
            estimate = Estimate(slope, (error + tolerance.rtol / 64 * slope.abs()) * slope.any())
        measured = Measured(direction, estimate)
        if count < _ROUNDS:
            self._measured.append(measured)
        return measured

    def _resolved(self, estimate: Estimate) -> Tensor:
        """The rows whose error is small enough for agreement to mean something."""
        slope, error = estimate
        if self._tolerance.follows_noise:
            return error <= RESOLVED * typical_slope(estimate)
        return error <= self._fault / 8 + self._tolerance.rtol / 1000 * slope.abs()

    def _residuals(
        self, mode: Mode, measured: Measured, *, first: bool
    ) -> Iterator[tuple[Tensor, float, float]]:
        """Groups of rows, each with its residual and the noise that is expected in it."""
        __tracebackhide__ = True
        direction, (slope, error) = measured
        usable = (error < inf) & slope.isfinite()
        slope = slope.masked_fill(~usable, 0)
        rounding = 8 * self._tolerance.roundoff
        if isinstance(mode, Forward):
            residual = (mode.product(direction) - slope).abs_().nan_to_num_(inf, inf)
            residual.masked_fill_(~usable, 0)
            noise = error + rounding * (slope.abs() + typical_slope(measured.estimate))
            excess = (residual - MARGIN * noise).nan_to_num_(inf, inf, -inf)
            for row in (excess.argmax(), residual.argmax()):
                yield row[None], float(residual[row]), float(noise[row])
            return
        for output, part in enumerate(self._subject.outputs.parts):
            for block in _blocks(error[part.start : part.stop], usable[part.start : part.stop]):
                weights = self._subject.outputs.zeros(part.size)
                weights[block] = self._draws.vector(len(block))
                terms = mode.product(output, weights, twice=first).mul_(direction)
                rows = block + part.start
                difference = float(terms.sum() - weights[block].dot(slope[rows]))
                yield rows, abs(difference), float(error[rows].norm() + rounding * terms.norm())


def typical_slope(estimate: Estimate) -> float:
    """The root mean square of the slopes that stand clear of their errors."""
    slope, error = estimate
    clear = slope[error < slope.abs() / 10]
    return float(clear.square().mean().sqrt()) if len(clear) else 0.0


def _blocks(error: Tensor, usable: Tensor) -> Iterator[Tensor]:
    """Rows of like noise, in blocks: a block's noise grows with its size and its loudest row."""
    bands = (error.clamp(min=1e-12).log2() / 4).floor()
    for band in bands[usable].unique():
        rows = ((bands == band) & usable).nonzero()[:, 0]
        yield from rows.chunk(min(8, 1 + len(rows) // 64))
