"""Whether doing the same again gives the same numbers."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.failure import CheckFailed, failure
from gradconf.function.space import Space, alike, largest

# The share of a tensor's largest element by which another order of summation may move any element.
# It is torch's default atol for a tensor of size one, and about 80 roundings of float32, which a
# float64 function may use inside.
_REORDERED = 1e-5
_ROUNDINGS = 4  # the same in half precision: the sum's, the product's, and one for each run
# A tensor that cancels to zero keeps the rounding of its terms, which are as large as those of the
# other tensors. This many roundings is the random walk of a sum of 4,096 terms.
_CANCELLED = 64
_HEADROOM = 10  # two runs show less than the whole spread


def rounding_share(dtype: torch.dtype) -> float:
    return max(_REORDERED, _ROUNDINGS * torch.finfo(dtype).eps)


def distances(first: Tensor, second: Tensor) -> Tensor:
    """Zero between two NaNs or equal infinities, and infinite between one and a number."""
    return (first - second).abs_().nan_to_num_(inf, inf).masked_fill_(alike(first, second), 0)


def finite_size(vector: Tensor) -> float:
    return largest(vector.nan_to_num(0, 0, 0))


class Spread(NamedTuple):
    """The largest difference between two runs."""

    amount: float
    is_rounding: bool = True  # no more than another order of summation explains
    is_garbage: bool = False  # less than any rounding, as where unwritten memory is read


def spread_of(space: Space, first: Tensor, second: Tensor, dtype: torch.dtype) -> Spread:
    """`dtype` is the coarsest that the numbers have passed through."""
    if torch.equal(first, second):
        return Spread(0.0)
    apart, size, precision = distances(first, second), finite_size(first), torch.finfo(dtype)
    floor = min(_CANCELLED * precision.eps, rounding_share(dtype)) * size
    is_rounding = all(
        largest(space.of(part, apart))
        <= max(floor, rounding_share(dtype) * finite_size(space.of(part, first)))
        for part in space.parts
    )
    amount = largest(apart)
    least = max(torch.finfo(torch.float64).tiny, precision.eps**2 * size)
    return Spread(amount, is_rounding, amount < least)


def unsteady(what: str, spread: Spread, nondet_tol: float, cause: str = "") -> CheckFailed:
    """A `cause` that was found is a bug, however small the spread."""
    advice = cause or "That is no rounding. Look for state, unwritten memory, or random numbers."
    if spread.is_rounding and not spread.is_garbage and not cause:
        advice = (
            "That is the size of rounding, as from atomic adds. "
            f"nondet_tol={_HEADROOM * spread.amount:.0e} would cover it."
        )
    headline = f"two {what} differ by {spread.amount:.1e} (nondet_tol={nondet_tol:g})"
    return failure("nondeterministic", headline, advice)
