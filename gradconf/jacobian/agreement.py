"""Whether one tensor agrees with the truth: as a whole, in each slice, and in each element."""

from functools import reduce
from math import inf, sqrt

import torch
from torch import Tensor

from gradconf.function.once import once
from gradconf.function.space import alike, largest
from gradconf.oracles.rounding import Grade

_CHUNK = 2**16  # elements that stay in the cache
# A single error is this many times its measured size about once in a million, at the default
# factor. Over n equal elements the margin falls as 1 / sqrt(n).
_SINGLE = 4
NEARER = 2**10  # a step so much shorter crosses hardly any kink, yet float64 resolves its bend
_CANCELLED = 2**-6  # of its rounding: a tensor that is less is zero, and is shown to be so


class Agreement:
    """`actual` and `truth` are float64 or complex128. `dtype` is the one that `actual` came in.

    With a `rough` size, an element is held only to the rounding of that, or of the largest one.
    """

    def __init__(
        self,
        actual: Tensor,
        truth: Tensor,
        dtype: torch.dtype,
        grade: Grade,
        factor: float,
        *,
        rough: float | None = None,
    ) -> None:
        self.actual, self.truth, self.dtype, self.grade = actual, truth, dtype, grade
        self.factor, self._rough = factor, rough
        self._noise: Tensor | None = None  # like all that follows, in units of `_scale`
        self._gain_noise = 0.0

    def is_plain(self) -> bool:
        """The usual case, in one sweep: every element is within its own rounding."""
        actual, truth = self.actual.reshape(-1), self.truth.reshape(-1)
        if not len(truth):
            return True
        if not (floor := self.factor * self._floor(truth, 1)) < inf:
            return False
        share = self.factor * self.grade.relative
        return all(
            (given - true).abs().sub_(true.abs(), alpha=share).max() <= floor
            for given, true in zip(actual.split(_CHUNK), truth.split(_CHUNK), strict=True)
        )

    def holds(self) -> bool:
        """Within the rounding that is known so far."""
        error, noise = self.error, self._noise
        if not largest(error) < inf:
            return False
        squares, own = error.square(), self._own.square()
        axes = range(error.dim())
        limits = [self._limit(own, [*axes])]
        if squares.mean() > self.factor**2 * limits[0]:
            return False
        for axis in axes if error.dim() > 1 else ():
            others = [each for each in axes if each != axis]
            limits.append(self._limit(own, others))
            if (squares.mean(others, keepdim=True) > self.factor**2 * limits[-1]).any():
                return False
        single = self._own
        if error.dim() > 1:  # an element is no surer than its row or its column
            single = single.maximum(reduce(torch.maximum, limits[1:]).sqrt_().mul_(_SINGLE))
        if noise is not None:
            single = single.maximum(_SINGLE * noise)
        return bool((error <= self.factor * single).all()) and self._is_unbiased()

    def allow_for(self, other: Tensor, share: float = 1) -> None:
        """Count a `share` of how far another right result is from the truth as rounding."""
        change = self._change(other)
        self._gain_noise = max(self._gain_noise, self._gain(change))
        self._raise_noise(change.abs() * share)

    def bend(self, ahead: Tensor, behind: Tensor) -> Tensor:
        """From runs at opposite sides of the inputs, whose sum leaves kinks and curvature."""
        return (self._change(ahead) + self._change(behind)).abs() / 2

    def allow_for_jumps(self, far: Tensor, near: Tensor) -> None:
        """From the bends at two steps. Curvature falls with the step's square, and excuses nothing.

        A `near` that has not even fallen in proportion has crossed a kink itself.
        """
        curvature = (near * NEARER**2).masked_fill_(near * NEARER > far, 0)
        self._raise_noise((far - 2 * curvature).clamp_(min=0))  # twice, for the higher orders

    def allow_for_own(self, again: Tensor) -> None:
        """From the function's own result at inputs that differ in their last digits."""
        change = ((again - self.actual).abs() / self._scale).nan_to_num_(0, 0)
        most = self._exact.abs().clamp_(min=rms(self._exact)) * self.grade.resolved
        self._raise_noise((change / 2).minimum(most))

    def accept(self, other: Tensor) -> None:
        """An element is right, too, where it is that of the reference in its own dtype."""
        apart = ((self.actual - other).abs() / self._scale).nan_to_num_(inf, inf)
        self.error = self.error.minimum(apart)

    @once
    def error(self) -> Tensor:
        actual, truth = self.actual, self.truth
        excused = alike(actual, truth) | truth.isnan()
        if not truth.is_complex():  # the dtype may overflow, where the truth is that large
            edge = torch.finfo(self.dtype).max * (1 - self.factor * self.grade.relative)
            excused |= actual.isinf() & (truth * actual.sign() >= edge)
        return ((actual - truth).abs() / self._scale).nan_to_num_(inf, inf).masked_fill_(excused, 0)

    def excess(self) -> Tensor:
        """Each element's error, in units of what it alone is allowed."""
        allowed = self._own if self._noise is None else self._own.maximum(self._noise)
        return (self.error / allowed).nan_to_num_(0, inf) / (self.factor or 1)

    def shares(self, where: tuple[slice, ...] = ()) -> tuple[float, float]:
        """The error and the rounding in a region, as shares of the truth's size there."""
        rounding = self._own if self._noise is None else self._own.maximum(self._noise)
        size = rms(self._exact[where]) or rms(self._exact) or 1 / self._scale
        return rms(self.error[where]) / size, rms(rounding[where]) / size

    def is_resolved(self, limit: float) -> bool:
        """Whether the error that rounding excuses is too small to be a gross fault."""
        size = rms(self._exact)
        has_cancelled = self._noise is not None and size <= _CANCELLED * rms(self._noise)
        return rms(self.error) <= limit * size or has_cancelled or not size

    def is_as_close_as(self, other: Tensor) -> bool:
        return rms(self.error) <= self.factor * rms(self._change(other))

    def sensitivity(self, near: Tensor) -> float:
        """The share by which rounding the inputs moves the truth, from a step `NEARER` than it."""
        change = self._change(near).abs() * NEARER
        if self._noise is not None:  # the step may have crossed a kink
            change = change.minimum(self._noise)
        return rms(change) / (rms(self._exact) or 1)

    def is_residue(self, other: Tensor) -> bool:
        """Whether the truth is itself only rounding, given a run that rounds a few last digits."""
        return rms(self._change(other)) >= rms(self._exact) / _SINGLE

    @once
    def _scale(self) -> float:
        return largest(self.truth.abs().nan_to_num_(0, 0, 0)) or 1.0

    @once
    def _exact(self) -> Tensor:
        return (self.truth / self._scale).masked_fill_(~self.truth.isfinite(), 0)

    @once
    def _own(self) -> Tensor:
        return (self._exact.abs() * self.grade.relative).add_(self._floor(self._exact, self._scale))

    def _floor(self, truth: Tensor, scale: float) -> float:
        grade, info = self.grade, torch.finfo(self.dtype)
        underflow = info.tiny * (info.eps / 2 if grade.tiny else 1) / scale  # others may flush
        if self._rough is not None:
            greatest = largest(truth.abs() if truth.is_complex() else truth)
            return underflow + grade.relative * max(greatest, self._rough / scale)
        return underflow + grade.overall * rms(truth)

    def _limit(self, own: Tensor, axes: list[int]) -> Tensor:
        """The mean square that rounding explains in each slice."""
        limit = own.mean(axes, keepdim=True)
        if self._noise is None:
            return limit
        squares = self._noise.square()
        noise = squares.mean(axes, keepdim=True)
        return limit.maximum(noise * _margin(squares, axes).square())

    def _is_unbiased(self) -> bool:
        """Rounding averages out along the truth, where a wrong factor does not."""
        squares = self._exact.abs().square()
        chance = self._gain_noise * float(_margin(squares, [*range(squares.dim())]))
        allowed = max(chance, rms(self._own) / (rms(self._exact) or 1))
        if self._noise is not None:
            scatter = float((self._noise.square() * squares).sum().sqrt() / squares.sum())
            allowed = max(allowed, scatter)
        return self._gain(self._change(self.actual)) <= self.factor * allowed

    def _change(self, other: Tensor) -> Tensor:
        change = (other - self.truth) / self._scale
        return change.masked_fill_(~change.isfinite(), 0)

    def _gain(self, change: Tensor) -> float:
        exact = self._exact
        return float((change * exact.conj()).mean().abs()) / (rms(exact) ** 2 or 1)

    def _raise_noise(self, noise: Tensor) -> None:
        self._noise = noise if self._noise is None else self._noise.maximum(noise)


def _margin(squares: Tensor, axes: list[int]) -> Tensor:
    """From `_SINGLE`, where one element makes up a slice, down to one."""
    unevenness = squares.square().sum(axes, keepdim=True).sqrt() / squares.sum(axes, keepdim=True)
    return 1 + (_SINGLE - 1) * unevenness.nan_to_num_(1, 1)


def rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / sqrt(tensor.numel() or 1)
