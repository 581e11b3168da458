"""The usual way to a pass: a few random directions, each with one finite difference."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from math import inf, isnan, sqrt
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.space import largest
from gradconf.jacobian.bound import Evidence, chance
from gradconf.jacobian.linearity import assembled
from gradconf.jacobian.modes import Jacobian, Tester
from gradconf.jacobian.tolerance import Tolerance
from gradconf.jacobian.units import Units, units_of
from gradconf.jacobian.verdict import Route
from gradconf.oracles.differences import Differences, combine, noise_gain
from gradconf.oracles.ladder import has_jumps
from gradconf.oracles.line import Line
from gradconf.oracles.stencils import BOTH_SIDES, ONE_SIDE

MOST_PROBES = 32  # enough for the bound when each probe's chance is 0.4
# A probe's chance of missing a wrong entry: three good ones meet the bound, and six fair ones.
_GOOD, _FAIR, _HOPELESS = 0.004, 0.04, 0.5
# Spoiled probes. Each multiplies the chance that the bound must beat by about their number.
_MOST_SPOILED = 4
_STRIDE = 16  # between reaches: rounding and the number of kinks crossed change as much
_NARROWEST = 2.0**-25  # below it, the rounding of a value of one is too much for the bound
_WIDEST = 2.0**-5  # above it, the curvature of a function of size one is
_CANCELLATION = 1e4  # the most by which a function's inner terms are taken to exceed its values
_KEPT = 4  # probes that the other mode uses again
_NODES = {
    (2, False): (1.0, -1.0),
    (4, False): (1.0, -1.0, 0.5, -0.5),
    (2, True): (1.0, 0.5),
    (4, True): (1.0, 0.5, 0.75, 0.25),
}


class Step(NamedTuple):
    order: int
    reach: float


class Allowance(NamedTuple):
    """For a gradient that is only meant to be within `rtol`."""

    units: Units
    gain: float  # a factor that all of it is off by
    weights: Tensor | None  # for each input, smaller where its entries may be further off


class _Difference(NamedTuple):
    direction: Tensor
    slope: Tensor
    changes: list[Tensor]  # at the nodes of the second order
    step: Step


class QuickProbes:
    """For one range of inputs. Those near the edge of a domain go to one side, in a second turn."""

    def __init__(
        self,
        differences: Differences,
        tolerance: Tolerance,
        columns: range,
        allowance: Allowance | None = None,
        cramped: Tensor | None = None,
    ) -> None:
        self._differences = differences
        self._tolerance = tolerance
        self._columns = columns
        self._allowance = allowance
        self._only = cramped
        self._route: Route = "probes" if allowance is None else "probes within the tolerance"
        self._draws = Draws(differences.subject.inputs.device, stream=0 if cramped is None else 5)
        self._recent: deque[_Difference] = deque(maxlen=_KEPT)
        self._widest = 0.0
        self._second_turn: QuickProbes | None = None
        self._has_jumps: bool | None = None
        self.closest: tuple[float, float, Units] | None = None  # a residual, its gain, its units
        self.is_linear = False  # the last proof had a fair probe that was assembled from pieces
        self._may_be_quadratic = cramped is None
        self._step = Step(2, differences.first_reach)
        if cramped is None and differences.eps is None:
            # A value's error is about an eighth of the spacing that `_rounding` starts from.
            while (
                chance(self._rounding(self._step) / 8 / tolerance.atol if tolerance.atol else 0)
                > _GOOD
            ):
                if (wider := self._wider(self._step)) is None:
                    break
                self._step = wider

    def prove(self, jacobian: Jacobian, budget: int) -> bool:
        """Whether probes show that no entry is wrong. Past `budget`, only fair ones go on."""
        __tracebackhide__ = True
        testers: deque[tuple[Tester, Units]] = deque(maxlen=_KEPT)
        self.is_linear = False
        if not self._run(jacobian, budget, testers, []):
            return False
        cramped = self._differences.room.cramped(self._widest)
        inside = None if cramped is None else cramped[self._columns.start : self._columns.stop]
        if cramped is None or inside is None or not inside.any():
            return True
        self.is_linear = False  # for the inputs that stood still
        if inside.all():  # nothing has moved yet, so the scale is not known
            testers.clear()
        turn = self._second_turn
        if turn is None or turn._only is None or not torch.equal(turn._only, cramped):
            given = (self._differences, self._tolerance, self._columns, self._allowance, cramped)
            turn = self._second_turn = QuickProbes(*given)
            # From one side rounding counts ten times more, but few inputs add little curvature.
            turn._step = self._step._replace(reach=min(self._step.reach * _STRIDE, _WIDEST))
        # A wrong entry is in only one of the two turns, so both may use the same weights.
        return turn._run(jacobian, MOST_PROBES, deque(maxlen=1), list(testers))

    def _run(
        self,
        jacobian: Jacobian,
        budget: int,
        used: deque[tuple[Tester, Units]],
        spare: list[tuple[Tester, Units]],
    ) -> bool:
        __tracebackhide__ = True
        evidence, allowance = Evidence(self._route), self._allowance
        seen: dict[Step, list[float]] = {}
        fixed = spare[-1][1] if spare else allowance and allowance.units
        for number, (probe, order) in zip(range(MOST_PROBES), self._probes(), strict=False):
            if self._differences.inner is not None:
                return False
            if spare:
                tester, units = spare.pop()
            else:
                units = fixed or self._units(probe, jacobian)
                draws = self._draws if number or fixed else None
                in_pieces = partial(assembled, jacobian, self._columns)
                apply = in_pieces if number == 1 and self._only is None else jacobian.apply
                tester = jacobian.tester(draws, units.emphasis, apply)
                used.append((tester, units))
            analytical = tester.analytical(probe.direction)
            residual = self._residual(analytical, tester.numerical(probe.slope), units)
            looks = 1
            if probe.step.order < order:
                looks, self._may_be_quadratic = 2, False
                if chance(residual) > _GOOD:
                    self._recent.pop()
                    probe = self._difference(probe.direction, self._step, probe.changes)
                    residual = self._residual(analytical, tester.numerical(probe.slope), units)
            evidence.add(min(1, looks * chance(residual)))
            self.is_linear |= number == 1 and chance(residual) <= _FAIR
            if evidence.is_enough:
                return True
            seen.setdefault(probe.step, []).append(residual)
            if chance(residual) > _FAIR and (
                number + 1 >= budget or self._jumps(probe, residual, units)
            ):
                return False
            if not self._choose_step(probe, seen, units):
                return False
        return False

    def _probes(self) -> Iterator[tuple[_Difference, int]]:
        """Each with the order that is wanted. For a product of two inputs the second is exact at
        any reach, so the first probe that wants more gets only half of its evaluations at first.
        """
        __tracebackhide__ = True
        yield from [(each, each.step.order) for each in self._recent]
        differences = self._differences
        while True:
            step = self._step
            direction = self._draws.direction(differences.subject.inputs, self._columns)
            if self._only is not None:
                direction = direction.abs().mul_(differences.room.away).mul_(self._only)
            elif (cramped := differences.room.cramped(step.reach)) is not None:
                direction = direction.masked_fill(cramped, 0)
            if self._allowance is not None and self._allowance.weights is not None:
                direction = direction * self._allowance.weights
            self._widest = max(self._widest, step.reach)
            taken = Step(2, step.reach) if self._may_be_quadratic else step
            yield self._difference(direction, taken, []), step.order

    def _difference(self, direction: Tensor, step: Step, known: list[Tensor]) -> _Difference:
        __tracebackhide__ = True
        nodes = self._nodes(step)
        steps = [node * step.reach for node in nodes[len(known) :]]
        changes = known + self._differences.changes(direction, steps)
        self._recent.append(
            _Difference(direction, combine(changes, nodes, step.reach), changes[:2], step)
        )
        return self._recent[-1]

    def _units(self, probe: _Difference, jacobian: Jacobian) -> Units:
        # A narrower step must not buy a pass with its own noise.
        reach = max(probe.step.reach, self._differences.first_reach)
        noise = noise_gain(self._nodes(probe.step)) / reach
        given = (probe.slope, len(self._columns), noise, lambda: jacobian.weakest_share)
        return units_of(self._differences, self._tolerance, *given)

    def _residual(self, analytical: Tensor, numerical: Tensor, units: Units) -> float:
        """In units of a wrong entry. Where signs are not random, a draw is twice as likely."""
        __tracebackhide__ = True
        gain = 1.0 if self._allowance is None else self._allowance.gain
        size = largest(torch.sub(analytical, numerical, alpha=gain))
        residual = size and (size / units.least if units.least else inf)
        residual = inf if isnan(residual) else residual * (1 if self._only is None else 2)
        if chance(residual) > _GOOD and (self.closest is None or residual < self.closest[0]):
            fit = float((analytical * numerical).sum() / numerical.square().sum())
            self.closest = (residual, fit, units)
        return residual

    def _choose_step(self, probe: _Difference, seen: dict[Step, list[float]], units: Units) -> bool:
        """Pick the next probe's step from those before it. Returns whether there is hope."""
        residual, self._step = seen[probe.step][-1], probe.step
        if chance(residual) <= _FAIR:
            return True
        typical = {step: median_low(residuals) for step, residuals in seen.items()}
        self._step = min(typical, key=typical.__getitem__)
        best = chance(typical[self._step])
        # Kinks that spoil one reach spoil every wider one.
        spoiled = min(
            (s.reach for s in seen if s.reach > probe.step.reach and typical[s] >= 1), default=inf
        )
        if sum(each >= 1 for residuals in seen.values() for each in residuals) > _MOST_SPOILED:
            return False
        if probe.step == self._step or best >= _HOPELESS:
            for other in self._remedies(probe, residual * units.least, units.least):
                if other not in seen and other.reach < spoiled:
                    self._step = other
                    return True
        return best < _HOPELESS

    def _remedies(self, probe: _Difference, residual: float, fault: float) -> Iterator[Step]:
        """Only a residual that the step explains may be chased: other steps can hide a fault."""
        order, reach = step = probe.step
        unseen = self._differences.own.roundoff * largest(probe.slope) / reach
        if residual <= _CANCELLATION * (self._rounding(step) + unseen) and (
            wider := self._wider(step)
        ):
            yield wider
        bend = self._bend(probe)
        if order == 2 and residual < bend / _STRIDE:  # a kink would leave as much as the bend
            yield Step(4, reach)
        narrower = Step(order, reach / _STRIDE)
        is_sharp = narrower.reach >= _NARROWEST and self._rounding(narrower) < 8 * fault
        if is_sharp and not residual > _STRIDE * bend:
            yield narrower

    def _jumps(self, probe: _Difference, residual: float, units: Units) -> bool:
        """A probe that met jumps may have met a staircase, whose slope the next one could miss."""
        __tracebackhide__ = True
        if self._has_jumps is None and residual > 1 and self._bend(probe) > units.least:
            stencil = BOTH_SIDES if self._only is None else ONE_SIDE
            line = Line(self._differences, probe.direction, stencil)
            self._has_jumps = has_jumps(line, probe.step.reach, units.least)
        return bool(self._has_jumps)

    def _bend(self, probe: _Difference) -> float:
        return float((probe.changes[0] / probe.step.reach).sub_(probe.slope).norm())

    def _wider(self, step: Step) -> Step | None:
        """Two strides at once where that is safe, since one seldom makes a probe good."""
        differences = self._differences
        limit, near, far = differences.eps or _WIDEST, step.reach * _STRIDE, step.reach * _STRIDE**2
        if step.order == 2 and far <= limit and differences.room.cramped(far) is None:
            return Step(4, far)
        return Step(4, near) if near <= limit else None

    def _rounding(self, step: Step) -> float:
        differences = self._differences
        spacing = differences.own.roundoff * differences.magnitude
        return spacing * noise_gain(self._nodes(step)) * sqrt(2) / step.reach

    def _nodes(self, step: Step) -> tuple[float, ...]:
        return _NODES[step.order, self._only is not None]
