"""How far a right implementation in some dtype may be from the exact result."""

from collections.abc import Callable, Iterator
from math import log2, sqrt
from typing import Any, NamedTuple

import torch

from gradconf.function.arithmetic import HALVES, Grid
from gradconf.function.subject import Subject
from gradconf.oracles.casts import CastWatcher

_GOLDEN = (sqrt(5) - 1) / 2  # its multiples spread evenly, and none is a short binary fraction
_SINGLE_ROUNDOFF = 2.0**-24


class Grade(NamedTuple):
    """The errors that need no measuring, and the grid on which larger ones are measured."""

    relative: float  # of each element
    overall: float  # of the tensor's root mean square, for an element that is far smaller
    bits: int
    resolved: float  # the largest share of a tensor that rounding may excuse in a pass
    tiny: float = 0.0
    terms: float = 1.0  # in the sum that makes an element, judging by the sizes of the tensors

    def grids(self, count: int, coarser_by: int = 0) -> Iterator[Grid]:
        for number in range(count * coarser_by + 1, count * (coarser_by + 1) + 1):
            yield Grid(self.bits - coarser_by, 1 + number * _GOLDEN % 1, self.tiny)

    def summing(self, terms: float) -> "Grade":
        """With room for a plain running sum in float32, whose error is a random walk."""
        if self.relative < SINGLE.relative:
            return self
        relative = max(self.relative, _SINGLE_ROUNDOFF * sqrt(terms))
        return self._replace(relative=relative, terms=terms)


# Half precision gets one rounding, since a kernel computes in float32 and rounds its result.
# Float32 has no wider type to lean on: 128 roundings cover fast exponentials and other orders of
# summation. Float64 may hold a float32 constant, or the result of an iteration.
# A small element gets a sixteenth of a typical one's rounding in half precision, for terms that a
# kernel drops or approximates. The most that is excused in half precision is what units that flip
# do to a small network, and otherwise it is five times torch's `rtol`.
_RESOLVED = 0.005
_BFLOAT16 = Grade(2**-8, 2**-12, 8, 0.1)
_FLOAT16 = Grade(2**-11, 2**-15, 11, 0.05, 2**-14)
SINGLE = Grade(2**-17, 2**-20, 22, _RESOLVED)
DOUBLE = Grade(2**-23, 2**-32, 22, _RESOLVED)
EXACT = Grade(2**-38, 2**-40, 40, _RESOLVED)  # float64 alone. Beyond it, entries are looked at
_GRADES = (
    (DOUBLE, torch.float64),
    (SINGLE, torch.float32),
    (_FLOAT16, torch.float16),
    (_BFLOAT16, torch.bfloat16),
)


def grade_of(dtype: torch.dtype) -> Grade:
    info = torch.finfo(dtype)
    if dtype.itemsize == 1:
        return Grade(info.eps / 2, info.eps / 32, round(1 - log2(info.eps)), 0.25, info.tiny)
    return next(grade for grade, kind in _GRADES if torch.finfo(kind).eps == info.eps)


def finest_grids(wide: torch.dtype | None, count: int = 2) -> Iterator[Grid]:
    """They change little more than a twin's own rounding."""
    return (EXACT if wide is torch.float64 else SINGLE).grids(count)


class Inside(NamedTuple):
    """The coarsest dtype that a forward pass computes in, as far as torch can see."""

    dtype: torch.dtype
    by_autocast: bool


class _Watcher(CastWatcher):
    saw_autocast = False
    device = "cpu"

    def __torch_function__(self, func: Callable[..., Any], *arguments: Any, **kwargs: Any) -> Any:
        self.saw_autocast |= torch.is_autocast_enabled(self.device)
        return super().__torch_function__(func, *arguments, **kwargs)


def inside(subject: Subject) -> Inside:
    __tracebackhide__ = True
    if subject.dtype in HALVES:
        return Inside(subject.dtype, False)
    watcher, device = _Watcher(subject.dtype), subject.leaves[0].device.type
    watcher.device = device if torch.amp.is_autocast_available(device) else "cpu"
    with watcher.watching():
        subject.run(subject.binding.tensors)
    dtypes = [cast.dtype for cast in watcher.casts if cast.dtype.itemsize > 1]
    coarsest = max([subject.dtype, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)
    return Inside(coarsest, watcher.saw_autocast)
