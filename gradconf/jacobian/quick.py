"""The usual way to a pass: a few random directions, each with one finite difference."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from math import inf, isnan
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.draws import SPREAD, Draws, density
from gradconf.function.space import largest
from gradconf.jacobian.bound import FAIR, GOOD, HOPELESS, MOST_PROBES, Evidence, Odds
from gradconf.jacobian.difference import Difference, Step
from gradconf.jacobian.linearity import assembled
from gradconf.jacobian.modes import Jacobian, Tester
from gradconf.jacobian.steps import Steps
from gradconf.jacobian.tolerance import Tolerance
from gradconf.jacobian.units import Scale, Units
from gradconf.jacobian.verdict import Route
from gradconf.oracles.differences import Differences, combine, noise_gain
from gradconf.oracles.ladder import has_jumps
from gradconf.oracles.line import Line
from gradconf.oracles.stencils import BOTH_SIDES, ONE_SIDE

# Probes that are not fair, after one met a kink. More leave no step that suits all rows, and
# ladders, which give each row its own, cost less.
_MOST_AMONG_KINKS = 2
_SECOND_TURN = 0.1  # its part of the budget, since the draws decide which inputs come to it
_KEPT = 4  # probes that the other mode uses again


class Allowance(NamedTuple):
    """For a gradient that is only meant to be within `rtol`."""

    units: Units
    gain: float  # a factor that all of it is off by
    weights: Tensor | None  # for each input, smaller where its entries may be further off


class QuickProbes:
    """For one range of inputs. Those near the edge of a domain go to one side, in a second turn."""

    def __init__(
        self,
        differences: Differences,
        tolerance: Tolerance,
        columns: range,
        route: Route = "probes",
        allowance: Allowance | None = None,
        cramped: Tensor | None = None,
        after: Steps | None = None,
    ) -> None:
        self._differences = differences
        self._tolerance = tolerance
        self._columns = columns
        self._allowance = allowance
        self._only = cramped
        self._odds = Odds(density(SPREAD), differences.subject.outputs.size > 1)
        self._steps = Steps(differences, tolerance.atol, self._odds, after)
        self._scale = Scale(differences, tolerance, len(columns))
        self._route = route
        self._draws = Draws(differences.subject.inputs.device, 0 if cramped is None else 5, SPREAD)
        self._recent: deque[Difference] = deque(maxlen=0)
        self._widest = 0.0
        self._second_turn: QuickProbes | None = None
        self._has_jumps: bool | None = None
        self._closest: tuple[float, Tensor, Tensor, Units] | None = None
        self._is_rounding = False  # the latest residual
        self.met_kinks = self._closest_is_kinked = False
        self.is_linear = False  # the latest proof had a fair probe that was assembled from pieces

    def prove(self, jacobian: Jacobian, budget: int, *, keeps: bool = False) -> bool:
        """Whether probes show that no entry is wrong. Past `budget`, only fair ones go on.

        It `keeps` its differences if another mode is to use them.
        """
        __tracebackhide__ = True
        self._recent = deque(self._recent, maxlen=_KEPT if keeps else 0)
        testers: deque[tuple[Tester, Units]] = deque(maxlen=_KEPT)
        if not self._run(jacobian, budget, testers, []):
            self._recent.clear()  # they take much memory, and would fail the other mode too
            return False
        cramped = self._differences.room.cramped(self._widest, self._columns)
        if cramped is None:
            return True
        self.is_linear = False  # for the inputs that stood still
        if cramped.count_nonzero() == len(self._columns):  # nothing moved, so no scale is known
            testers.clear()
        turn = self._second_turn
        if turn is None or turn._only is None or not torch.equal(turn._only, cramped):
            given = (
                self._differences,
                self._tolerance,
                self._columns,
                self._route,
                self._allowance,
            )
            turn = self._second_turn = QuickProbes(*given, cramped, self._steps)
        turn._recent = deque(turn._recent, maxlen=self._recent.maxlen)
        # Each turn meets a bound of its own, so both may use the same weights.
        return turn._run(jacobian, MOST_PROBES, deque(maxlen=1), list(testers))

    def within(self, allowance: Allowance) -> "QuickProbes":
        """Probes that make use of the tolerance, and of what these have learnt."""
        again = QuickProbes(
            self._differences,
            self._tolerance,
            self._columns,
            "probes within the tolerance",
            allowance,
        )
        again._has_jumps = self._has_jumps
        return again

    def best_fit(self) -> tuple[float, Units] | None:
        """The factor by which the closest probe was off, unless only rounding was in the way."""
        if self._closest is None or self._is_rounding or self._has_jumps or self._closest_is_kinked:
            return None
        _, analytical, numerical, units = self._closest
        return float((analytical * numerical).sum() / numerical.square().sum()), units

    def _run(
        self,
        jacobian: Jacobian,
        budget: int,
        used: deque[tuple[Tester, Units]],
        spare: list[tuple[Tester, Units]],
    ) -> bool:
        __tracebackhide__ = True
        evidence = Evidence(self._route, 1 - _SECOND_TURN if self._only is None else _SECOND_TURN)
        allowance, steps = self._allowance, self._steps
        fixed = spare[-1][1] if spare else allowance and allowance.units
        self.is_linear, unfair = False, 0
        steps.begin(evidence)
        probes = self._probes()
        for number in range(MOST_PROBES):
            probe = next(probes)
            if self._differences.inner is not None:
                return False
            in_pieces = number == 1 and self._only is None
            if spare:
                tester, units = spare.pop()
            else:
                units = fixed or self._units(probe, jacobian)
                apply = partial(assembled, jacobian, self._columns) if in_pieces else jacobian.apply
                draws = self._draws if number or fixed else None
                tester = jacobian.tester(draws, units.emphasis, apply)
                if self._differences.room.cramped(probe.step.reach, self._columns) is not None:
                    used.append((tester, units))
            analytical, looks, reach = tester.analytical(probe.direction), 1, probe.step.reach
            residual = self._residual(analytical, probe, tester, units)
            is_hopeful = steps.learn(probe, residual, units.least)
            if is_hopeful and (other := steps.second_look(probe)):
                probe, looks = self._difference(probe.direction, other, probe), 2
                residual = self._residual(analytical, probe, tester, units)
                is_hopeful = steps.learn(probe, residual, units.least)
            if probe not in self._recent:
                self._recent.append(probe)
            found = looks * self._odds.chance(residual, steps.grain(probe.step))
            evidence.add(found if found < HOPELESS else 1.0)
            if found < HOPELESS:  # the others count for nothing, whichever inputs they left out
                self._widest = max(self._widest, reach, probe.step.reach)
            is_fair = self._odds.chance(residual) <= FAIR
            unfair += not is_fair
            self.is_linear |= in_pieces and is_fair
            if evidence.is_enough:
                return True
            size = residual * units.least
            self._is_rounding = not is_fair and steps.forecast.is_rounding(probe, size)
            self.met_kinks |= residual > 1 and probe.is_kink(size)
            if not is_fair and (number + 1 >= budget or self._jumps(probe, residual, units)):
                return False
            if not is_hopeful or (self.met_kinks and unfair > _MOST_AMONG_KINKS):
                return False
            del probe, tester  # so that the next one can use their memory
        return False

    def _probes(self) -> Iterator[Difference]:
        __tracebackhide__ = True
        yield from list(self._recent)
        differences = self._differences
        while True:
            step = self._steps.next
            direction = self._draws.direction(differences.subject.inputs, self._columns)
            if grain := self._steps.grain(step):
                direction = (direction / grain).round_().mul_(grain)
            if self._only is not None:
                direction = differences.room.to_one_side(direction, self._only)
            elif (cramped := differences.room.cramped(step.reach, self._columns)) is not None:
                direction = direction.masked_fill(cramped, 0)
            if self._allowance is not None and self._allowance.weights is not None:
                direction = direction * self._allowance.weights
            yield self._difference(direction, step)

    def _difference(
        self, direction: Tensor, step: Step, before: Difference | None = None
    ) -> Difference:
        __tracebackhide__ = True
        nodes = step.nodes
        known = before.changes if before and before.step.reach == step.reach else []
        missing = [node * step.reach for node in nodes[len(known) :]]
        changes = known + self._differences.changes(direction, missing)
        return Difference(direction, combine(changes, nodes, step.reach), changes, step)

    def _units(self, probe: Difference, jacobian: Jacobian) -> Units:
        # A narrower step must not buy a pass with its own noise.
        reach = max(probe.step.reach, self._differences.first_reach)
        noise = noise_gain(probe.step.nodes) / reach
        return self._scale.units(probe.slope, noise, jacobian)

    def _residual(
        self, analytical: Tensor, probe: Difference, tester: Tester, units: Units
    ) -> float:
        """In units of a wrong entry. Where signs are not random, a draw is twice as likely."""
        gain = 1.0 if self._allowance is None else self._allowance.gain
        numerical = tester.numerical(probe.slope)
        size = largest(torch.sub(analytical, numerical, alpha=gain)) * tester.scale
        residual = size and (size / units.least if units.least else inf)
        residual = inf if isnan(residual) else residual * (1 if self._only is None else 2)
        is_closest = self._closest is None or residual < self._closest[0]
        if is_closest and self._odds.chance(residual) > GOOD:
            self._closest = residual, analytical, numerical, units
            self._closest_is_kinked = residual > 1 and probe.is_kink(residual * units.least)
        return residual

    def _jumps(self, probe: Difference, residual: float, units: Units) -> bool:
        """A probe that met jumps may have met a staircase, whose slope the next one could miss."""
        __tracebackhide__ = True
        is_wide = probe.step.reach > self._steps.first
        if is_wide and probe.is_curved(residual * units.least):
            return False
        if self._has_jumps is None and residual > 1 and probe.bend > units.least:
            stencil, reach = BOTH_SIDES if self._only is None else ONE_SIDE, probe.step.reach
            steps = [node * reach for node in probe.step.nodes]
            known = dict(zip(steps, probe.changes, strict=False))
            line = Line(self._differences, probe.direction, stencil, known)
            self._has_jumps = has_jumps(
                line, reach, units.least, bool(probe.kinks_if_exact(units.least))
            )
        return bool(self._has_jumps)
