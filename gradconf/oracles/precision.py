"""The steps and margins that suit each floating-point type."""

from functools import cache
from math import inf
from typing import NamedTuple

import torch

# An error estimate rests on three residuals, so it falls short by this factor about once in a
# thousand times, although it is set at four standard deviations. Nothing is concluded within it.
MARGIN = 4
TORCH_STEP = 1e-6  # torch's default eps: a function that torch can check survives this step


class Precision(NamedTuple):
    """A reach is the largest step of a difference. All are powers of two, which add exactly."""

    dtype: torch.dtype
    first_reach: float  # where rounding and curvature balance, for a function of size one
    dense_reach: float  # the most for a direction that moves every input
    widest_reach: float  # beyond it, a polynomial fits no everyday function
    felt_up_to: float  # inputs larger than this get steps in proportion
    grid: float  # of a direction's values, so that the first steps are taken exactly
    stair: float  # the jumps of a staircase with wider stairs are meant, as those of floor are
    aim: float  # the error, relative to the slope, at which trying other steps stops

    @property
    def roundoff(self) -> float:
        return torch.finfo(self.dtype).eps

    @property
    def is_double(self) -> bool:
        return self.dtype is torch.float64

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize < 4


# A central difference is best at roundoff**(1/3), a cubic fit at roundoff**(1/5). Float64 can
# afford the former, which crosses fewer kinks. Its aim is a thousandth of torch's atol.
# The draws are already on a grid that suits it. In half precision no step is ever good enough to
# stop at, and stairs of any width may be its rounding.
_TABLE = (
    Precision(torch.float64, 2**-17, 2**-7, 2**-3, 256, 0, 2**-15, 1e-8),
    Precision(torch.float32, 2**-5, 2**-3, 2**-1, 1, 2**-6, 2**-11, 2e-5),
    Precision(torch.float16, 2**-3, 2**-3, 2**-1, 1, 2**-3, inf, 0),
    Precision(torch.bfloat16, 2**-1, 2**-1, 2**-1, 1, 2**-3, inf, 0),
)


@cache
def precision_of(dtype: torch.dtype) -> Precision:
    """The record of a real or complex dtype. Types of eight bits get that of bfloat16."""
    roundoff = torch.finfo(dtype).eps
    return next((each for each in _TABLE if each.roundoff >= roundoff), _TABLE[-1])
