"""The usual way to a pass: a few random directions, each with one finite difference."""

from collections import deque
from collections.abc import Iterator
from math import inf, isnan
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.draws import Draws, spot
from gradconf.function.modes import Forward, Mode, Reverse
from gradconf.function.space import largest
from gradconf.function.subject import Subject
from gradconf.numerics.bound import Evidence, chance
from gradconf.numerics.differences import Stencil
from gradconf.numerics.tolerance import Tolerance

MOST_PROBES = 32
# Steps are powers of two, so that adding one is exact.
_TINY, _SMALL, _USUAL = Stencil(2**-25), Stencil(2**-21), Stencil(2**-17)
_STEEP, _CURVED, _WIDE, _WIDEST = (Stencil(2**power, points=4) for power in (-18, -14, -10, -4))
# What to try after a poor probe. Larger steps escape rounding; smaller ones kinks and curvature.
_ALTERNATIVES = {
    _USUAL: (_WIDE, _SMALL, _STEEP),
    _SMALL: (_TINY, _STEEP),
    _STEEP: (_CURVED, _SMALL),
    _CURVED: (_STEEP, _USUAL),
    _WIDE: (_WIDEST, _CURVED, _USUAL),
}
_GOOD, _FAIR, _HOPELESS = 0.004, 0.04, 0.5  # a probe's chance of missing a wrong entry


class Probe(NamedTuple):
    direction: Tensor
    slope: Tensor
    ahead: Tensor
    stencil: Stencil


class Prober:
    """Probes one range of inputs. Its finite differences serve both modes."""

    def __init__(self, subject: Subject, tolerance: Tolerance, columns: range) -> None:
        self._subject = subject
        self._tolerance = tolerance
        self._columns = columns
        self._draws = Draws(subject.inputs.device)
        self._fault = subject.smallest_fault(tolerance.atol)
        self._stencil = _USUAL
        if "eps" in tolerance.chosen:
            self._stencil = Stencil(tolerance.eps)
        elif chance(self._rounding(_USUAL) / 8, self._fault) > _GOOD:
            self._stencil = _WIDE
        self.recent: deque[Probe] = deque(maxlen=3)

    def passes(self, mode: Mode, budget: int) -> bool:
        """Whether probes show that no entry is wrong. Past `budget`, only good ones go on."""
        __tracebackhide__ = True
        parts = self._subject.outputs.parts
        groups = [n for n, part in enumerate(parts) if part.size] if type(mode) is Reverse else [0]
        pending = {group: Evidence() for group in groups}
        quietest: dict[int, tuple[float, Probe]] = {}
        worst_at: dict[Stencil, list[float]] = {}
        for count, probe in zip(range(MOST_PROBES), self._probes(), strict=False):
            worst = 0.0
            for group, evidence in list(pending.items()):
                residual = self._residual(mode, group, probe, first=count == 0)
                worst = max(worst, residual)
                evidence.add(chance(residual, self._fault))
                if group not in quietest or residual < quietest[group][0]:
                    quietest[group] = (residual, probe)
                if evidence.is_enough:
                    del pending[group]
            if not pending:
                return isinstance(mode, Forward) or all(
                    self._spot_check(mode, group, *quietest[group]) for group in groups
                )
            worst_at.setdefault(probe.stencil, []).append(worst)
            if count + 1 >= budget:
                self._stencil = probe.stencil
                if chance(worst, self._fault) > _FAIR:
                    break
            elif not self._choose_stencil(probe, worst_at):
                break
        return False

    def _probes(self) -> Iterator[Probe]:
        yield from list(self.recent)
        while True:
            stencil = self._stencil
            direction = self._draws.direction(self._subject.inputs, self._columns)
            self.recent.append(Probe(direction, *stencil.slope(self._subject, direction), stencil))
            yield self.recent[-1]

    def _residual(self, mode: Mode, output: int, probe: Probe, *, first: bool) -> float:
        __tracebackhide__ = True
        if isinstance(mode, Forward):
            residual = largest(mode.product(probe.direction).sub_(probe.slope))
        else:
            outputs = self._subject.outputs
            part = outputs.parts[output]
            weights = self._draws.vector(part.size)
            analytical = mode.product(output, weights, twice=first).dot(probe.direction)
            residual = abs(float(analytical) - float(weights.dot(outputs.of(part, probe.slope))))
        return inf if isnan(residual) else residual

    def _spot_check(self, mode: Reverse, output: int, residual: float, probe: Probe) -> bool:
        """Dense probes never reach code that treats zeros specially, so try a one-hot one."""
        __tracebackhide__ = True
        part = self._subject.outputs.parts[output]
        row = spot(range(part.start, part.stop))
        difference = float(mode.row(row).dot(probe.direction)) - float(probe.slope[row])
        return abs(difference) <= max(self._fault / 8, 4 * residual)

    def _choose_stencil(self, probe: Probe, worst_at: dict[Stencil, list[float]]) -> bool:
        """Pick the next probe's stencil from those before it. Returns whether there is hope."""
        residual = worst_at[probe.stencil][-1]
        self._stencil = probe.stencil
        if chance(residual, self._fault) <= _GOOD:
            return True
        typical = {each: sorted(seen)[(len(seen) - 1) // 2] for each, seen in worst_at.items()}
        self._stencil = min(typical, key=typical.__getitem__)
        best = chance(typical[self._stencil], self._fault)
        if probe.stencil == self._stencil or best >= _HOPELESS:
            for other in _ALTERNATIVES.get(probe.stencil, () if len(typical) > 1 else (_SMALL,)):
                if other not in worst_at and self._could_help(other, probe, residual):
                    self._stencil = other
                    return True
        return best < _HOPELESS

    def _could_help(self, other: Stencil, probe: Probe, residual: float) -> bool:
        """Only a residual that the step explains may be chased: other steps can hide a fault."""
        tolerance, step = self._tolerance, probe.stencil.step
        if "eps" in tolerance.chosen and other.step * other.points / 2 > tolerance.eps:
            return False  # that eps may be what keeps the function inside its domain
        if other.step > step:
            return residual <= 1e4 * (self._rounding(probe.stencil) + tolerance.roundoff / step)
        if other.points == probe.stencil.points == 4:  # curvature falls with the fourth power
            return residual * (other.step / step) ** 4 < self._fault / 1000 and residual < 0.1
        if tolerance.roundoff * largest(self._subject.value) / other.step > self._fault / 8:
            return False
        bend = (probe.ahead - self._subject.value).div_(step).sub_(probe.slope)
        return not residual > 8 * float(torch.linalg.vector_norm(bend))

    def _rounding(self, stencil: Stencil) -> float:
        return self._tolerance.roundoff * self._subject.magnitude / stencil.step
