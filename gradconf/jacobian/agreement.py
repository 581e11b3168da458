"""Whether one tensor agrees with the truth: as a whole, in each slice, and in each element."""

from functools import reduce
from math import inf, sqrt

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradconf.function.arithmetic import CHUNK
from gradconf.function.once import once
from gradconf.function.space import alike, largest
from gradconf.jacobian.row_terms import RowTerm, RowTerms
from gradconf.oracles.rounding import Grade

# A single error is this many times its measured size about once in a million, at the default
# factor. Over n equal elements the margin falls as 1 / sqrt(n).
_SINGLE = 4
NEARER = 2**10  # a step so much shorter crosses hardly any kink, yet float64 resolves its bend
_CANCELLED = 2**-6  # of its rounding: a tensor that is less is zero, and is shown to be so
# Of what an element is allowed, for a factor common to all. Rounding to nearest leaves none, and
# each truncation 0.72 roundings: at the default factor, there is room for three of these.
_COMMON = 3 / 4
_MODERATE = torch.finfo(torch.float32)  # in its range, float64 holds the fourth power of any error


class Agreement:
    """`dtype` is the one that the function's tensor has.

    With a `rough` size, an element is held only to the rounding of that, or of the largest one.
    Nothing of the tensors' size is made until `is_plain` has failed.
    """

    row_terms: RowTerms | None = None
    row_term: RowTerm | None = None  # the reason why `holds` failed, if it is the only one

    def __init__(
        self, given: Tensor, true: Tensor, dtype: torch.dtype, grade: Grade, factor: float
    ) -> None:
        self._given, self._true, self.dtype, self.grade = given, true, dtype, grade
        self.factor, self.size = factor, rms(true)
        self.rough: float | None = None
        self._wide = torch.complex128 if dtype.is_complex else torch.float64
        self._noise: Tensor | None = None  # like all that follows, in units of `_scale`
        self._gain_noise = 0.0
        self._spread = 0.0  # of the noise without jumps, which are no sign that terms cancel

    @once
    def actual(self) -> Tensor:
        return self._given.to(self._wide)

    @once
    def truth(self) -> Tensor:
        return self._true.to(self._wide)

    @once
    def greatest(self) -> float:
        """The truth's largest finite magnitude."""
        is_finite = self.size < inf and not self._true.is_complex()
        return largest(self._true if is_finite else self._true.abs().nan_to_num_(0, 0, 0))

    def is_plain(self) -> bool:
        """The usual case, in one sweep: no element is off by more than a common factor may be."""
        if not self._true.numel():
            return True
        if not self.size < inf:
            return False
        factor = _COMMON * self.factor
        share, floor = factor * self.grade.relative, factor * self._floor(self.size, 1)
        pairs = [(self._given, self._true)]
        if self._true.numel() > CHUNK:
            pairs = [*zip(*(each.reshape(-1).split(CHUNK) for each in pairs[0]), strict=True)]
        return all(
            float((given - true.to(self._wide)).abs().sub_(true.abs(), alpha=share).max()) <= floor
            for given, true in pairs
        )

    def holds(self) -> bool:
        """Within the rounding that is known so far."""
        self.row_term = None
        if not (self._is_small() and self._is_unbiased()):
            return False
        if self.row_terms:
            own = self._own(_rms_over(self._exact, [-1]))[..., 0] * sqrt(self._exact.shape[-1])
            self.row_term = self.row_terms.find(self._apart, own, self._noise)
        return self.row_term is None

    def is_finite(self) -> bool:
        return self._worst() < inf

    def allow_for(self, other: Tensor, share: float = 1) -> None:
        """Count a `share` of how far another right result is from the truth as rounding."""
        change = self._change(other)
        self._gain_noise = max(self._gain_noise, self._gain(change))
        if self.row_terms:
            self.row_terms.allow_for(change)
        self._spread = max(self._spread, rms(change))
        self._raise_noise(change.abs().mul_(share))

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
        self._raise_noise_up_to(change / 2, self.grade.resolved)

    def allow_for_operators(self, other: Tensor) -> None:
        """From a run with torch's own operators in `dtype`. They may scatter, but not be biased."""
        change = self._change(other)
        if self.row_terms:
            self.row_terms.allow_for(change)
        self._raise_noise_up_to(change.abs(), self.grade.resolved / _SINGLE)

    def is_repeated_by(self, other: Tensor) -> bool:
        """Whether another result has this one's error too."""
        return rms(self._change(other) - self._apart) <= rms(self._apart) / _SINGLE < inf

    def accept(self, other: Tensor) -> None:
        """An element is right, too, where it is that of the reference in its own dtype."""
        apart = (self.actual - other).abs().div_(self._scale).nan_to_num_(inf, inf)
        self._left = self.error = torch.minimum(self.error, apart, out=apart)

    @once
    def error(self) -> Tensor:
        return self._left.abs()

    def excess(self) -> Tensor:
        """Each element's error, in units of what it alone is allowed."""
        return (self.error / self._rounding()).nan_to_num_(0, inf) / (self.factor or 1)

    def shares(self, where: tuple[slice, ...] = ()) -> tuple[float, float]:
        """The error and the rounding in a region, as shares of the truth's size there."""
        size = rms(self._exact[where]) or self._size or 1 / self._scale
        return rms(self.error[where]) / size, rms(self._rounding()[where]) / size

    def is_resolved(self, limit: float) -> bool:
        """Whether the error that rounding excuses is too small to be a gross fault."""
        return self._size <= _CANCELLED * self._spread or rms(self._left) <= limit * self._size

    def is_as_close_as(self, other: Tensor) -> bool:
        return rms(self._left) <= self.factor * rms(self._change(other))

    def sensitivity(self, near: Tensor) -> float:
        """The share by which rounding the inputs moves the truth, from a step `NEARER` than it."""
        change = self._change(near).abs() * NEARER
        if self._noise is not None:  # the step may have crossed a kink
            change = change.minimum(self._noise)
        return rms(change) / (self._size or 1)

    def is_residue(self, other: Tensor) -> bool:
        """Whether the truth is itself only rounding, given a run that rounds a few last digits."""
        return rms(self._change(other)) >= self._size / _SINGLE

    @once
    def _scale(self) -> float:
        return 1.0 if _MODERATE.tiny < self.greatest < _MODERATE.max else self.greatest or 1.0

    @once
    def _exact(self) -> Tensor:
        if self._scale == 1 and self.size < inf:
            return self.truth
        return (self.truth / self._scale).masked_fill_(~self.truth.isfinite(), 0)

    @once
    def _size(self) -> float:
        return rms(self._exact)

    @once
    def _apart(self) -> Tensor:
        """The error with its sign. It is infinite for a NaN, and zero where nothing is known."""
        apart = self._minus_truth(self._given)
        if rms(apart) < inf:
            return apart
        actual, truth = self.actual, self.truth
        excused = alike(actual, truth) | truth.isnan()
        if not truth.is_complex():  # the dtype may overflow, where the truth is that large
            edge = torch.finfo(self.dtype).max * (1 - self.factor * self.grade.relative)
            excused |= actual.isinf() & (truth * actual.sign() >= edge)
        return apart.masked_fill_(~apart.isfinite(), inf).masked_fill_(excused, 0)

    @once
    def _left(self) -> Tensor:
        """What `accept` has left of the error."""
        return self._apart

    def _worst(self) -> float:
        return largest(self.error if self._left.is_complex() else self._left)

    def _floor(self, size: float, scale: float) -> float:
        grade, info = self.grade, torch.finfo(self.dtype)
        underflow = info.tiny * (info.eps / 2 if grade.tiny else 1) / scale  # others may flush
        if self.rough is not None:
            return underflow + grade.relative * max(self.greatest, self.rough) / scale
        return underflow + grade.overall * size

    def _own(self, sizes: Tensor) -> Tensor:
        """The rounding that needs no measuring, in the place of these magnitudes."""
        return sizes.mul_(self.grade.relative).add_(self._floor(self._size, self._scale))

    def _rounding(self) -> Tensor:
        own = self._own(self._exact.abs())
        return own if self._noise is None else own.clamp_(min=self._noise)

    def _is_small(self) -> bool:
        left, noise, dims = self._left, self._noise, range(self._left.dim())
        squares = None if noise is None else noise.square()
        slices = [[each for each in dims if each != axis] for axis in dims if len(dims) > 1]
        limits = []
        for axes in ([*dims], *slices):
            limit = self._own(_rms_over(self._exact, axes))
            if squares is not None:
                limit.clamp_(min=squares.mean(axes, keepdim=True).sqrt_() * _margin(squares, axes))
            if not (_rms_over(left, axes) <= self.factor * limit).all():
                return False
            limits.append(_SINGLE * limit)
        # An element is no surer than its row or its column.
        if slices and self._worst() <= self.factor * max(float(e.min()) for e in limits[1:]):
            return True
        floors = limits[1:] if noise is None else [*limits[1:], _SINGLE * noise]
        # In a sum of rounded terms, such as a weight's gradient, small elements have cancelled.
        share = min(1, sqrt(self.grade.terms) * self.grade.overall / self.grade.relative)
        floors.append(limits[0] * (share / _SINGLE))
        single = reduce(Tensor.clamp_min_, floors, self._own(self._exact.abs()))
        return bool((self.error <= single.mul_(self.factor)).all())

    def _is_unbiased(self) -> bool:
        """Rounding averages out along the truth, where a wrong factor does not."""
        size, gain = self._size, self._gain(self._apart)
        if not gain < inf:  # an infinity that has been accepted
            gain = self._gain(self._change(self._given))
        own = self.grade.relative + self._floor(size, self._scale) / (size or 1)
        if gain <= self.factor * _COMMON * own:
            return True
        squares, noise = self._exact.abs().square(), self._rounding()
        chance = self._gain_noise * float(_margin(squares, [*range(squares.dim())]))
        scatter = float((noise.square() * squares).sum().sqrt() / squares.sum())
        return gain <= self.factor * max(chance, scatter)

    def _minus_truth(self, other: Tensor) -> Tensor:
        change = other.to(self._wide, copy=True).sub_(self.truth)
        return change if self._scale == 1 else change.div_(self._scale)

    def _change(self, other: Tensor) -> Tensor:
        change = self._minus_truth(other)
        return change if rms(change) < inf else change.masked_fill_(~change.isfinite(), 0)

    def _gain(self, change: Tensor) -> float:
        along = float(torch.vdot(self._exact.reshape(-1), change.reshape(-1)).abs())
        return along / (change.numel() * self._size**2 or 1)

    def _raise_noise(self, noise: Tensor) -> None:
        self._noise = noise if self._noise is None else noise.clamp_(min=self._noise)

    def _raise_noise_up_to(self, noise: Tensor, share: float) -> None:
        self._raise_noise(noise.minimum(self._exact.abs().clamp_(min=self._size) * share))


def _margin(squares: Tensor, axes: list[int]) -> Tensor:
    """From `_SINGLE`, where one element makes up a slice, down to one."""
    unevenness = vector_norm(squares, dim=axes, keepdim=True) / squares.sum(axes, keepdim=True)
    return unevenness.nan_to_num_(1, 1).mul_(_SINGLE - 1).add_(1)  # type: ignore[no-any-return]


def _rms_over(tensor: Tensor, axes: list[int]) -> Tensor:
    norms: Tensor = vector_norm(tensor, dim=axes, keepdim=True)
    return norms.mul_(sqrt(norms.numel() / tensor.numel()))


def rms(tensor: Tensor) -> float:
    if tensor.dtype.to_real() is not torch.float64:  # whose squares may leave its range
        tensor = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return float(vector_norm(tensor)) / sqrt(tensor.numel() or 1)
