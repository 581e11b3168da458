"""The residual that a right gradient will leave at any step, judging by the probes so far.

Rounding falls with the reach, and the error from curvature grows with its square or fourth power.
Each residual tells the size of one of them.
"""

from math import hypot, inf, sqrt
from statistics import median_high

from gradconf.function.space import largest
from gradconf.jacobian.difference import Difference, Step
from gradconf.oracles.differences import Differences, noise_gain

_CANCELLATION = 1e4  # the most by which a function's inner terms are taken to exceed its values
_LONG_SUM = 16  # times the rounding of its result, that of a sum of some thousand terms
_USUAL_ERROR = 1 / 8  # of the spacing of a value
# By which a residual from curvature exceeded its estimate on smooth test functions, at the most.
_MISJUDGED_SECOND, _MISJUDGED_FOURTH = 64, 4


class Forecast:
    """Residuals are absolute here, and not in units of a fault."""

    def __init__(self, differences: Differences) -> None:
        self._differences = differences
        self._noise: list[float] = []  # residuals from rounding, at a reach and a gain of one
        self._curvature: dict[int, list[float]] = {2: [], 4: []}  # the same for each order
        self._is_measured = False  # the curvature, by a fourth order or by a residual

    def residual(self, step: Step) -> float:
        """Only after a probe that this `explains`."""
        rounding = self.usual_rounding(step)
        if self._noise:
            rounding = median_high(self._noise) * noise_gain(step.nodes) / step.reach
        return hypot(rounding, median_high(self._curvature[step.order]) * step.reach**step.order)

    def usual_rounding(self, step: Step) -> float:
        return self._rounding(step) * _USUAL_ERROR

    def is_rounding(self, probe: Difference, residual: float) -> bool:
        """Whether a residual is as small as this step allows."""
        moved = probe.moved / len(probe.slope)
        return residual <= _LONG_SUM * self._rounding(probe.step) * sqrt(moved)

    def explains(self, probe: Difference, residual: float) -> bool:
        """Learn from a residual, if rounding or curvature can have left it."""
        if not residual < inf:
            return False
        (order, reach, _), errors = probe.step, probe.truncations()
        is_curved, is_second = probe.is_curved(residual), order == 2
        most = errors[order] * (_MISJUDGED_SECOND if is_second else _MISJUDGED_FOURTH)
        if is_curved and residual <= most:
            is_noise = is_second and self.is_rounding(probe, residual)
        else:
            is_noise = self._may_have_cancelled(probe, residual)
            if not (is_noise or (is_curved and is_second)):
                return False
        if is_noise:
            self._noise.append(residual * reach / noise_gain(probe.step.nodes))
        if is_second and not is_noise:  # the residual tells more than the estimates
            share = residual / (errors[2] or inf)
            errors = {2: residual, 4: errors[4] * share * share}
        elif is_second and errors[2] > _MISJUDGED_SECOND * residual:
            errors = {2: 0.0, 4: 0.0}  # as in a product, which bends and has no third term
        self._note_curvature(errors, reach, is_measured=not (is_second and is_noise))
        return True

    def _note_curvature(self, errors: dict[int, float], reach: float, *, is_measured: bool) -> None:
        """A measurement replaces what was only estimated."""
        if is_measured or not self._is_measured:
            for order, error in errors.items():
                known = self._curvature[order][-2:] if self._is_measured else []
                self._curvature[order] = [*known, error / reach**order]
            self._is_measured = is_measured

    def _may_have_cancelled(self, probe: Difference, residual: float) -> bool:
        """Terms that cancel in a value still show in its slope along a direction of length one."""
        steepness = largest(probe.slope) / (largest(probe.direction) or 1)
        unseen = self._differences.own.roundoff * steepness / probe.step.reach
        return residual <= _CANCELLATION * (self._rounding(probe.step) + unseen)

    def _rounding(self, step: Step) -> float:
        differences = self._differences
        spacing = differences.own.roundoff * differences.magnitude
        return spacing * noise_gain(step.nodes) * sqrt(2) / step.reach
