"""Choosing each probe's step from what the probes before it have shown."""

from collections.abc import Iterator
from math import floor, inf, log2

from gradconf.jacobian.bound import FAIR, GOOD, HOPELESS, MOST_PROBES, Evidence, Odds
from gradconf.jacobian.difference import Difference, Step
from gradconf.jacobian.forecast import Forecast
from gradconf.oracles.differences import Differences

_STRIDE = 16  # between reaches: rounding and the number of kinks crossed change as much
_BLURRED = 0.1  # a chance at which probes that narrow past kinks take longer than ladders
_NARROWEST = 2.0**-25  # below it, the rounding of a value of one is too much for the bound
_WIDEST = 2.0**-5  # above it, the curvature of a function of size one is
_IDEAL = GOOD / 8  # a chance at which two probes meet the bound
_NEAR = 4  # the factor within which a forecast from the second order knows the best reach
_UNLUCKY = 2  # times a typical residual, the worst of a few, which is the one that counts
_SECOND_TURN = 3  # probes that the inputs without room for a step usually take
# Spoiled probes. Each multiplies the chance that the bound must beat by about their number.
_MOST_SPOILED = 4
_COARSEST_GRAIN = 2.0**-7  # of a direction; with it, four probes still meet the bound


class Steps:
    """Only a residual that its step explains may be chased, since other steps can hide a fault.

    Residuals are in units of `fault`, the least error that the probes must rule out.
    """

    def __init__(
        self, differences: Differences, atol: float, odds: Odds, after: "Steps | None"
    ) -> None:
        """The steps that come `after` others are for the inputs that may go only to one side."""
        self._differences = differences
        self._chance = odds.chance
        self._is_exact = False
        self._limit = differences.eps or _WIDEST
        # Some values of a direction are small. Twice the reach meets stairs as often as a ladder.
        self.first = differences.eps or 2 * differences.first_reach
        self._may_look_again = after is None
        self.forecast = Forecast(differences)
        if after is not None:
            # From one side rounding counts ten times more, but few inputs add little curvature.
            order, reach, _ = after.next
            self.next: Step = Step(order, min(reach * _STRIDE ** (2 / order), _WIDEST), True)
            return
        # The second order is exact for a product of two inputs, so it gets the first look.
        self.next = Step(2, self._planned(atol) if differences.eps is None else self.first, False)

    def grain(self, step: Step) -> float:
        """The grid of a direction that every input can follow exactly, where that matters."""
        if step.reach >= _NARROWEST or not self._is_exact:
            return 0.0
        differences = self._differences
        return differences.own.roundoff * 2.0 ** floor(log2(differences.input_size)) / step.reach

    def begin(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._residuals: list[float] = []
        self._fair: set[Step] = set()

    def second_look(self, probe: Difference) -> Step | None:
        """Another step along the first direction, which costs no further pass of autograd."""
        may, self._may_look_again = self._may_look_again, False
        if not may or self.next == probe.step or self.next.reach < self.first:
            return None
        if self.next.order == 4 and 1 / _NEAR <= self.next.reach / probe.step.reach <= _NEAR:
            return self.next._replace(reach=probe.step.reach)  # half of its values are known
        # The direction leaves out only those inputs that had no room for its own step.
        has_room = self.next.reach <= probe.step.reach or not self._is_cramped(self.next)
        return self.next if has_room else None

    def learn(self, probe: Difference, residual: float, fault: float) -> bool:
        """Choose the next step. Returns whether there is hope."""
        chance, seen, self.next = self._chance(residual), self._residuals, probe.step
        seen.append(residual)
        if chance <= FAIR:
            self._fair.add(probe.step)
        if chance <= GOOD:
            return True
        hopeless = sum(self._chance(each) >= HOPELESS for each in seen)
        if sum(each >= 1 for each in seen) > _MOST_SPOILED or hopeless > 2 * _MOST_SPOILED:
            return False
        if not self._is_exact and self.forecast.explains(probe, residual * fault):
            costs = {each: self._cost(each, chance, fault) for each in self._candidates(probe.step)}
            self.next = min(costs, key=costs.__getitem__)
            return costs[self.next][0] < inf or (chance < HOPELESS and len(seen) < _MOST_SPOILED)
        if probe.step in self._fair:  # so this one may have been unlucky
            self._fair.remove(probe.step)
            return True
        if probe.step.reach > self.first:  # the plan has failed
            self.next, self._limit = probe.step._replace(order=2, reach=self.first), self.first
            return True
        if probe.is_kink(residual * fault) and (clear := self._past_kinks(probe, fault)):
            self.next, self._limit = clear, clear.reach
            return True
        return chance < HOPELESS

    def _candidates(self, step: Step) -> Iterator[Step]:
        """The best reach of each order, and the best for which all inputs have room."""
        yield step
        # A narrower second order could hide a staircase as mere curvature.
        for order, least in (2, min(step.reach, self.first)), (4, _NARROWEST):
            count = max(0, floor(log2(self._limit / least))) + 1
            steps = [Step(order, self._limit / 2**n, step.is_one_sided) for n in range(count)]
            yield (best := min(steps, key=self.forecast.residual))
            if self._is_cramped(best):
                yield next((each for each in steps if not self._is_cramped(each)), best)

    def _cost(self, step: Step, latest: float, fault: float) -> tuple[float, float]:
        """The passes that a proof still takes, and the chance of each probe."""
        chance = self._chance(_UNLUCKY * self.forecast.residual(step) / fault)
        probes = self._evidence.wanting(latest, chance, MOST_PROBES)
        second_turn = _SECOND_TURN * self._is_cramped(step)
        return (probes + second_turn) * (step.order + 1), chance

    def _is_cramped(self, step: Step) -> bool:
        room = self._differences.room
        return room.eps is None and not step.is_one_sided and step.reach > room.least

    def _past_kinks(self, probe: Difference, fault: float) -> Step | None:
        step = probe.step
        if kinks := probe.kinks_if_exact(fault):
            self._is_exact = True
            clear = step._replace(order=2, reach=step.reach / 2 ** floor(log2(kinks * _STRIDE)))
            return clear._replace(reach=clear.reach * max(1, self.grain(clear) / _COARSEST_GRAIN))
        clear = step._replace(reach=min(step.reach, self._differences.first_reach) / _STRIDE)
        is_sharp = clear.reach >= _NARROWEST and self._chance_of_rounding(clear, fault) < _BLURRED
        return clear if is_sharp else None

    def _planned(self, atol: float) -> float:
        """Wider for large outputs: by two strides where there is room, and by one if need be."""
        reach = self._differences.first_reach
        while atol and (chance := self._chance_of_rounding(Step(2, reach, False), atol)) > _IDEAL:
            room = 2.0 ** floor(log2(self._differences.room.least))
            wider = max(reach * _STRIDE, min(reach * _STRIDE**2, room))
            if wider > _WIDEST or (chance <= GOOD and (wider > room or reach > self.first)):
                break
            reach = wider
        return max(reach, self.first)

    def _chance_of_rounding(self, step: Step, fault: float) -> float:
        return self._chance(self.forecast.usual_rounding(step) / fault)
