"""A failure as one number: how far autograd is from a finite difference along one direction."""

from collections.abc import Iterable
from contextlib import nullcontext
from math import isfinite, nan
from typing import NamedTuple

from torch import Tensor

from gradconf.call import Call
from gradconf.culprit.tap import Tap
from gradconf.failure import CheckFailed
from gradconf.function.arithmetic import DOUBLES
from gradconf.function.draws import Draws
from gradconf.function.space import Space, largest
from gradconf.function.twin import Twin

# A witness is this sharp, relative to its mismatch, so that shares of a few percent can be told.
SHARP = 0.01
_NEAR_A_TWIN = 5 * SHARP  # a twin has neither the step's error nor the function's rounding
# Without the engine's number to match, this many steps in a row must agree: two do so by chance.
_AGREEING = 3
# In float64: from torch's step up, for a noisy function, and then down, to clear a kink.
_DOUBLE_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-7, 1e-8, 1e-9, 1e-10)
_COARSE_STEPS = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)


class Witness(NamedTuple):
    call: Call
    direction: Tensor  # over the inputs
    weights: Tensor  # over the outputs
    step: float = nan
    analytical: float = nan
    numerical: float = nan

    @property
    def mismatch(self) -> float:
        return self.analytical - self.numerical

    def by_autograd(self, tap: Tap | None = None) -> float:
        subject = self.call.subject
        tensors = subject.binding.tensors
        with tap.on(subject.binding) if tap else nullcontext():
            results = subject.run(tensors)
        cotangents = subject.outputs.split(self.weights.clone())
        return _dot(self.direction, subject.gradient_at(tensors, results, cotangents))

    def agrees_with(self, twin: Twin) -> bool:
        true = _dot(self.direction, twin.pull(self.weights))
        return abs(true - self.numerical) <= _NEAR_A_TWIN * abs(self.mismatch)

    def by_differences(self, tap: Tap | None = None) -> float:
        """It evaluates the function ahead of the inputs, and then behind them."""
        subject = self.call.subject
        with tap.on(subject.binding) if tap else nullcontext():
            ahead, behind = subject.around(self.direction, (self.step, -self.step))
        return _dot(self.weights, ahead - behind) / (2 * self.step)


def witness_of(call: Call, error: CheckFailed) -> Witness | None:
    """`None` unless reverse mode shows the mismatch where the failure says. It may be NaN."""
    subject = call.subject
    direction = _vector(subject.inputs, error.input, error.input_index)
    weights = _vector(subject.outputs, error.output, error.output_index)
    found = Witness(call, direction, weights)
    found = found._replace(analytical=found.by_autograd())
    if not isfinite(found.analytical):
        return found
    steps: Iterable[float] = _DOUBLE_STEPS if subject.dtype in DOUBLES else _COARSE_STEPS
    scale = max(1.0, largest(subject.point[direction != 0].nan_to_num(0, 0, 0)))
    # A witness may step no further than the comparison did.
    most = call.derivatives.room.reach(direction, both_ways=True)
    trials = (found._replace(step=step) for step in _fitted(steps, scale, most))
    trials = (each._replace(numerical=each.by_differences()) for each in trials)
    given, true = error.analytical, error.numerical
    if isinstance(given, float) and isinstance(true, float) and given != true:
        room = SHARP * abs(given - true)
        if not abs(found.analytical - given) <= room:  # forward mode failed, or another layout
            return None
        return next((each for each in trials if abs(each.numerical - true) <= room), None)
    latest: list[Witness] = []
    for each in trials:
        latest = [*latest, each][-_AGREEING:]
        room = SHARP * abs(each.mismatch)
        is_steady = all(abs(other.numerical - each.numerical) < room for other in latest)
        is_wrong = abs(each.mismatch) > call.settings.rtol * abs(each.numerical)
        if len(latest) == _AGREEING and is_steady and is_wrong:
            return latest[1]
    return None


def _fitted(steps: Iterable[float], scale: float, most: float) -> list[float]:
    """The steps that there is room for, and in place of the others the largest ones that fit."""
    wanted = [step * scale for step in steps]
    fitting = [step for step in wanted if step <= most]
    return fitting + [most / 2**n for n in range(_AGREEING) if len(fitting) < len(wanted)]


def _vector(space: Space, path: str | None, index: tuple[int, ...] | None) -> Tensor:
    """Over the element that a failure names, or else over its tensor, or over all."""
    positions = range(space.size)
    for part in (each for each in space.parts if each.path == path):
        positions = range(part.start, part.stop)
        if index is not None and len(index) == len(part.shape):
            offset, width = 0, 2 if part.dtype.is_complex else 1
            for position, length in zip(index, part.shape, strict=True):
                offset = offset * length + position
            positions = positions[offset * width : (offset + 1) * width]
    if len(positions) == 1:
        return space.unit(positions[0])
    return Draws(space.device).direction(space, positions)


def _dot(chosen: Tensor, values: Tensor) -> float:
    """What is not chosen may well be NaN."""
    return float(chosen.dot(values.masked_fill(chosen == 0, 0)))
