"""Probes for noisy functions: every row gets its own step, and quiet rows go apart from loud."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.draws import Draws, spot
from gradconf.function.modes import Forward, Mode, Reverse
from gradconf.function.subject import Subject
from gradconf.numerics.bound import Evidence, chance
from gradconf.numerics.differences import Estimate, Ladder, Stencil, scales
from gradconf.numerics.tolerance import MARGIN, RESOLVED, Tolerance

_ROUNDS = 3  # directions that must each agree within their noise
_MOST_ROUNDS = 16
_APPROXIMATION = 1e-9  # the relative error of special functions, which no step reveals
_GRAIN = 2.0**-12  # of a direction that is rounded to the inputs' grid


class Measured(NamedTuple):
    direction: Tensor
    estimate: Estimate


class Finding(NamedTuple):
    proven: bool  # the miss bound holds
    within_noise: bool  # no residual exceeds the noise, and that is small
    differing: tuple[Measured, Tensor] | None = None  # along a direction, in rows of one output


class CarefulProber:
    def __init__(self, subject: Subject, tolerance: Tolerance, columns: range) -> None:
        self._subject = subject
        self._tolerance = tolerance
        self._columns = columns
        self._draws = Draws(subject.inputs.device)
        self._fault = subject.smallest_fault(tolerance.atol)
        self._measured: list[Measured] = []

    def examine(self, mode: Mode, *, insist: bool = False, lenient: bool = False) -> Finding:
        """`insist` goes on while the miss bound is in reach; `lenient` allows approximations."""
        __tracebackhide__ = True
        evidence, tolerance = Evidence(), self._tolerance
        slack = 0.0 if tolerance.follows_noise else self._fault / 64
        unseen = self._subject.outputs.zeros() == 0  # rows that no direction has resolved
        chances: list[float] = []
        for count in range(_MOST_ROUNDS):
            promising = insist and tolerance.is_double and sum(chances) <= 0.25 * len(chances)
            if count >= _ROUNDS and not promising and not unseen.any():
                break
            measured = self._measure(count, None if count < _ROUNDS or promising else unseen)
            resolved, worst = self._resolved(measured.estimate), 0.0
            for rows, residual, noise in self._residuals(mode, measured, resolved, count == 0):
                if lenient:
                    noise += _APPROXIMATION * float(measured.estimate.slope[rows].norm())
                if not residual <= MARGIN * noise + slack:
                    return Finding(False, False, (measured, rows))
                worst = max(worst, residual)
            unseen &= ~resolved
            chances.append(chance(worst, self._fault, _GRAIN) if resolved.all() else 1.0)
            evidence.add(chances[-1])
            if evidence.is_enough and tolerance.is_double:
                return Finding(True, True)
            if count + 1 == _ROUNDS and unseen.all():
                break
        return Finding(False, not unseen.any())

    def examine_zeros(self, mode: Reverse) -> Finding:
        """Large entries make a row loud, but its zeros have the tightest tolerance.

        So move only the inputs that autograd calls faint, and look at the rows that stand still.
        """
        __tracebackhide__ = True
        outputs, tolerance = self._subject.outputs, self._tolerance
        loud = self._measure(0).estimate.error > self._fault / 1000
        sizes = self._subject.inputs.zeros()
        for output, part in enumerate(outputs.parts):
            weights = self._draws.vector(part.size) * outputs.of(part, loud)
            sizes += mode.product(output, weights).abs()
        direction = self._direction() * (tolerance.rtol * sizes <= tolerance.atol)
        slope, _ = Stencil(min(2**-26, tolerance.eps)).slope(self._subject, direction)
        measured = Measured(direction, Estimate(slope, outputs.zeros()))
        for rows, residual, _ in self._residuals(mode, measured, loud & (slope == 0), False):
            if not residual <= self._fault / 8:
                return Finding(False, False, (measured, rows))
        return Finding(False, True)

    def noisiest(self) -> tuple[Measured, int] | None:
        """The row that stays furthest from being resolved, if one does."""
        rounds = [self._measure(count) for count in range(_ROUNDS)]
        unseen = ~torch.stack([self._resolved(each.estimate) for each in rounds]).any(0)
        errors = torch.stack([each.estimate.error for each in rounds]).amin(0)
        return (rounds[0], int(errors.masked_fill(~unseen, -1).argmax())) if unseen.any() else None

    @property
    def scale(self) -> float:
        return typical_slope(self._measure(0).estimate)

    def agrees_in_norm(self, mode: Mode) -> bool:
        """Fast mode's last word: the tolerances, applied to whole groups of rows."""
        tolerance = self._tolerance
        for count in range(_ROUNDS):
            measured = self._measure(count)
            slope, error = measured.estimate
            typical = typical_slope(measured.estimate)
            if not (error <= tolerance.allowed(slope.abs() + typical)).all():
                return False
            for rows, residual, _ in self._residuals(mode, measured, error < inf, False):
                size = (slope[rows].abs() + typical).norm()
                if not residual <= 2 * (tolerance.atol * len(rows) ** 0.5 + tolerance.rtol * size):
                    return False
        return True

    def _measure(self, count: int, only: Tensor | None = None) -> Measured:
        if count < len(self._measured):
            return self._measured[count]
        direction = self._direction()
        measured = Measured(direction, self._estimate(direction, only))
        if count < _ROUNDS:
            self._measured.append(measured)
        return measured

    def _direction(self) -> Tensor:
        """On the inputs' grid even at the smallest step, so that every step is taken exactly."""
        subject, tolerance = self._subject, self._tolerance
        grain = _GRAIN if tolerance.is_double else 2.0**-4
        direction = self._draws.direction(subject.inputs, self._columns)
        return (direction / grain).round_().mul_(grain).mul_(scales(subject.point, tolerance))

    def _estimate(self, direction: Tensor, only: Tensor | None) -> Estimate:
        subject, tolerance = self._subject, self._tolerance
        # Rows that are left over lie near kinks, where only small steps help.
        up_to = 2**-23 if only is not None and tolerance.is_double else inf
        up_to = min(up_to, tolerance.eps) if "eps" in tolerance.chosen else up_to
        rows = range(subject.outputs.size) if only is None else only.nonzero()[:, 0]
        slope, error = Ladder(subject, direction, tolerance, rows, up_to=up_to).best()
        if tolerance.follows_noise:
            # Autograd rounds too. But where nothing moves at all, it must give exactly zero.
            error = (error + tolerance.rtol / 64 * slope.abs()) * slope.any()
        if only is None:
            return Estimate(slope, error)
        whole = Estimate(subject.outputs.zeros(), subject.outputs.zeros() + inf)
        whole.slope[only], whole.error[only] = slope, error
        return whole

    def _resolved(self, estimate: Estimate) -> Tensor:
        """The rows whose error is small enough for agreement to mean something."""
        slope, error = estimate
        if self._tolerance.follows_noise:
            return error <= RESOLVED * typical_slope(estimate)
        return error - self._tolerance.rtol / 100 * slope.abs() <= self._fault / 8

    def _residuals(
        self, mode: Mode, measured: Measured, usable: Tensor, first: bool
    ) -> Iterator[tuple[Tensor, float, float]]:
        """Groups of rows, each with its residual and the noise that is expected in it."""
        __tracebackhide__ = True
        direction, (slope, error) = measured
        slope = slope.masked_fill(~usable, 0)
        rounding = 8 * self._tolerance.roundoff
        if not self._tolerance.is_double:  # autograd's sums round at the size of their large terms
            error = error + self._tolerance.roundoff * typical_slope(measured.estimate)
        if isinstance(mode, Forward):
            residual = (mode.product(direction) - slope).abs_().nan_to_num_(inf, inf)
            residual.masked_fill_(~usable, 0)
            noise = error + rounding * slope.abs()
            noise.masked_fill_(~usable, 0)
            excess = residual - MARGIN * noise
            beyond = excess - MARGIN * _APPROXIMATION * slope.abs()
            for row in (beyond.argmax(), excess.argmax(), residual.argmax()):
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
    if len(error) > 1 and usable[row := spot(range(len(error)))]:
        yield torch.tensor([row], device=error.device)  # for code that treats zeros specially
    bands = (error.clamp(min=1e-12).log2() / 4).floor()
    for band in bands[usable].unique():
        rows = ((bands == band) & usable).nonzero()[:, 0]
        yield from rows.chunk(min(8, 1 + len(rows) // 64))
