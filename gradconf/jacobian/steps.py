"""Choosing each probe's step from what the probes before it have shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import floor, inf, log2, sqrt
from statistics import median_low
from typing import NamedTuple

from torch import Tensor

from gradconf.function.once import once
from gradconf.function.space import largest
from gradconf.jacobian.bound import FAIR, GOOD, HOPELESS, chance
from gradconf.oracles.differences import Differences, combine, noise_gain

_STRIDE = 16  # between reaches: rounding and the number of kinks crossed change as much
_SHORT_STRIDE = 4  # in the fourth order, where the effect of curvature changes 256-fold with it
_BLURRED = 0.1  # a chance at which probes that narrow past kinks take longer than ladders
_NARROWEST = 2.0**-25  # below it, the rounding of a value of one is too much for the bound
_WIDEST = 2.0**-5  # above it, the curvature of a function of size one is
_CANCELLATION = 1e4  # the most by which a function's inner terms are taken to exceed its values
_LONG_SUM = 16  # times the rounding of its result, that of a sum of some thousand terms
_USUAL_ERROR = 1 / 8  # of the spacing of a value
# Spoiled probes. Each multiplies the chance that the bound must beat by about their number.
_MOST_SPOILED = 4
_WORTH_WIDENING = 0.01  # a chance at which five probes cost more than two of twice the order
_COARSEST_GRAIN = 2.0**-7  # of a direction; with it, four probes still meet the bound
_FEW_ROUNDED = 0.01  # of the rows: only a step into the next power of two rounds a selected value
_NODES = {
    (2, False): (1.0, -1.0),
    (4, False): (1.0, -1.0, 0.5, -0.5),
    (2, True): (1.0, 0.5),
    (4, True): (1.0, 0.5, 0.75, 0.25),
}


class Step(NamedTuple):
    order: int
    reach: float


@dataclass
class Difference:
    direction: Tensor
    slope: Tensor
    changes: list[Tensor]  # at the nodes of the second order
    step: Step

    def bends(self) -> Tensor:
        """For each row, how far the secant to the full reach is from the slope."""
        return (self.changes[0] / self.step.reach).sub_(self.slope)

    @once
    def bend(self) -> float:
        return float(self.bends().norm())

    def is_curved(self, residual: float) -> bool:
        """Whether curvature may explain a residual. A kink would leave as much as the bend."""
        return residual < self.bend / _STRIDE

    def is_kink(self, residual: float) -> bool:
        return self.bend / _STRIDE <= residual <= self.bend * _STRIDE

    def kinks_if_exact(self, fault: float) -> int:
        """The rows that met a kink, if the others are straight to the last digit, as in a sort."""
        bends = self.bends().abs_()
        bent, kinks = int(bends.count_nonzero()), int((bends >= fault).count_nonzero())
        straight = int(self.slope.count_nonzero()) - bent
        return kinks if bent - kinks < _FEW_ROUNDED * straight else 0


class Steps:
    """Only a residual that its step explains may be chased, since other steps can hide a fault.

    Residuals are in units of `fault`, the least error that the probes must rule out.
    """

    def __init__(self, differences: Differences, atol: float, after: "Steps | None") -> None:
        """The steps that come `after` others are for the inputs that may go only to one side."""
        self._differences = differences
        self._is_one_sided = after is not None
        self._seen: dict[Step, list[float]] = {}
        self._is_exact = False
        self._limit = differences.eps or _WIDEST
        self._planned: Step | None = None
        if after is not None:
            # From one side rounding counts ten times more, but few inputs add little curvature.
            stride = _STRIDE if after.next.order == 2 else _SHORT_STRIDE
            self.next: Step = after.next._replace(reach=min(after.next.reach * stride, _WIDEST))
            return
        step = Step(2, differences.first_reach)
        if differences.eps is None and atol:
            while self._chance_of_rounding(step, atol) > GOOD and (wider := self._wider(step)):
                step = wider
        # The second order is exact for a product of two inputs, so it gets the first look.
        self._planned, self.next = step, Step(2, step.reach)

    def nodes(self, step: Step) -> tuple[float, ...]:
        return _NODES[step.order, self._is_one_sided]

    def grain(self, step: Step) -> float:
        """The grid of a direction that every input can follow exactly, where that matters."""
        if step.reach >= _NARROWEST or not self._is_exact:
            return 0.0
        differences = self._differences
        return differences.own.roundoff * 2.0 ** floor(log2(differences.input_size)) / step.reach

    def begin(self) -> None:
        self._seen = {}

    def second_look(self, probe: Difference, residual: float, fault: float) -> Step | None:
        """Another step along the first direction, which costs no further pass of autograd."""
        planned, self._planned = self._planned, None
        if planned is None or chance(residual) <= GOOD / _STRIDE:
            return None
        is_rounding, reach = self.is_rounding(probe, residual * fault), planned.reach
        if planned.order == 2:
            is_worth_it = is_rounding and chance(residual) > _WORTH_WIDENING
            return Step(4, far) if is_worth_it and (far := self._far(reach)) else None
        if is_rounding:  # no curvature shows
            return Step(2, wider) if (wider := self._roomy(reach * _STRIDE)) > reach else None
        if probe.is_curved(residual * fault):
            return planned
        self._seen[planned] = [residual]
        return Step(2, self._differences.first_reach)

    def is_rounding(self, probe: Difference, residual: float) -> bool:
        """Whether a residual, which is not in units here, is as small as this step allows."""
        moved = int(probe.slope.count_nonzero()) / len(probe.slope)
        return residual <= _LONG_SUM * self._rounding(probe.step) * sqrt(moved)

    def learn(self, probe: Difference, residual: float, fault: float) -> bool:
        """Choose the next step. Returns whether there is hope."""
        seen, self.next = self._seen, probe.step
        seen.setdefault(probe.step, []).append(residual)
        if chance(residual) <= FAIR:
            return True
        typical = {step: median_low(residuals) for step, residuals in seen.items()}
        self.next = min(typical, key=typical.__getitem__)
        best = chance(typical[self.next])
        # Kinks that spoil one reach spoil every wider one.
        spoiled = min(
            (s.reach for s in seen if s.reach > probe.step.reach and typical[s] >= 1), default=inf
        )
        every = [each for residuals in seen.values() for each in residuals]
        hopeless = sum(chance(each) >= HOPELESS for each in every)
        if sum(each >= 1 for each in every) > _MOST_SPOILED or hopeless > 2 * _MOST_SPOILED:
            return False
        if best > FAIR and (probe.step == self.next or best >= HOPELESS):
            for other in self._remedies(probe, residual * fault, fault):
                if other not in seen and other.reach < spoiled:
                    self.next = other
                    return True
        return best < HOPELESS

    def _remedies(self, probe: Difference, residual: float, fault: float) -> Iterator[Step]:
        order, reach = step = probe.step
        if not self._is_exact:
            # Terms that cancel in a value still show in its slope along a direction of length one.
            steepness = largest(probe.slope) / (largest(probe.direction) or 1)
            unseen = self._differences.own.roundoff * steepness / reach
            if residual <= _CANCELLATION * (self._rounding(step) + unseen):
                yield from self._wider_for(probe, residual)
            if self.is_rounding(probe, residual):
                return
        if probe.is_curved(residual):
            narrower = Step(4, reach / _SHORT_STRIDE)
            yield from (Step(4, reach), Step(4, reach / _STRIDE)) if order == 2 else (narrower,)
        elif not probe.is_kink(residual):
            return
        elif kinks := probe.kinks_if_exact(fault):
            self._is_exact = True
            clear = Step(2, reach / 2 ** floor(log2(kinks * _STRIDE)))
            yield Step(2, clear.reach * max(1, self.grain(clear) / _COARSEST_GRAIN))
        else:
            narrower = Step(order, reach / _STRIDE)
            if (
                narrower.reach >= _NARROWEST
                and self._chance_of_rounding(narrower, fault) < _BLURRED
            ):
                yield narrower

    def _wider_for(self, probe: Difference, residual: float) -> Iterator[Step]:
        """Only as far as the curvature that the probe shows leaves the residual smaller."""
        (order, reach), wider = probe.step, self._wider(probe.step)
        truncation = 0.0
        if order == 4:  # its error is about the square of the second order's, relative to the slope
            second = combine(probe.changes, self.nodes(Step(2, reach)), reach).sub_(probe.slope)
            truncation = (
                float(second.dot(second) / probe.slope.norm().clamp(min=residual)) / _STRIDE
            )
        if wider and truncation * _STRIDE**4 < residual:
            yield wider
        elif truncation * _SHORT_STRIDE**4 < residual and reach * _SHORT_STRIDE <= self._limit:
            yield Step(4, reach * _SHORT_STRIDE)

    def _wider(self, step: Step) -> Step | None:
        """Up to two strides at once where there is room, since one seldom makes a probe good."""
        near = step.reach * _STRIDE
        if near > self._limit:
            return None
        return Step(4, (step.order == 2 and self._far(step.reach)) or near)

    def _far(self, reach: float) -> float | None:
        far = self._roomy(reach * _STRIDE**2)
        return far if far >= reach * _STRIDE else None

    def _roomy(self, reach: float) -> float:
        """The most, up to this reach, that all inputs can go to both sides."""
        differences = self._differences
        room = differences.eps or min(_WIDEST, differences.room.least)
        return reach if reach <= room else float(2.0 ** floor(log2(room)))

    def _chance_of_rounding(self, step: Step, fault: float) -> float:
        return chance(self._rounding(step) * _USUAL_ERROR / fault)

    def _rounding(self, step: Step) -> float:
        differences = self._differences
        spacing = differences.own.roundoff * differences.magnitude
        return spacing * noise_gain(self.nodes(step)) * sqrt(2) / step.reach
