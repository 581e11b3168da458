"""Slopes from a few values: a cubic is fitted to them, and its misfit gives the error."""

from functools import cache
from itertools import combinations
from math import inf, prod
from typing import NamedTuple

import torch
from torch import Tensor

# A value at the point that misses the others' curve by this many times their own misfit. Pure
# noise does so about once in a hundred times, which only costs another window.
_BREAK = 16


class Estimate(NamedTuple):
    slope: Tensor
    error: Tensor

    def where(self, condition: Tensor, other: "Estimate") -> "Estimate":
        return Estimate(*(torch.where(condition, *pair) for pair in zip(self, other, strict=True)))

    def or_better(self, other: "Estimate") -> "Estimate":
        return self.where(self.error <= other.error, other)

    def of(self, rows: Tensor | slice | int) -> "Estimate":
        return Estimate(self.slope[rows], self.error[rows])


class Stencil(NamedTuple):
    """Steps, as shares of a reach. Four times the reach uses all but two of them again."""

    nodes: tuple[float, ...]
    misfit_gain: float  # the largest slope error that a kink causes, for a misfit of one
    noise_gain: float  # twice the slope's deviation, where values are rounded to steps of one

    @property
    def sides(self) -> tuple[int, ...]:
        return (1, -1) if min(self.nodes) < 0 else (1,)

    def fit(self, changes: Tensor, rounding: Tensor, reach: float) -> Estimate:
        """`changes` has a row for each node. `rounding` is the spacing of the values."""
        fitted, count = _weights(self.nodes).to(changes.device) @ changes, len(self.nodes) + 1
        slope, misfits = fitted[0], fitted[1:].abs_()
        error = misfits[:count].amax(0).mul_(self.misfit_gain)
        torch.maximum(error, rounding * self.noise_gain, out=error)
        if len(self.sides) == 1:
            # From one side, a kink inside the first step shows only as an offset of the rest.
            others = misfits[count + 1 :].amax(0).add_(rounding)
            error.masked_fill_(misfits[count] > _BREAK * others, inf)
        return Estimate(slope / reach, error.div_(reach).nan_to_num_(inf, inf))


BOTH_SIDES = Stencil((-1, -1 / 4, -1 / 16, 1 / 16, 1 / 4, 1), misfit_gain=10, noise_gain=1.5)
ONE_SIDE = Stencil((1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1), misfit_gain=32, noise_gain=5)


@cache
def _weights(nodes: tuple[float, ...]) -> Tensor:
    """From the changes: the slope, the misfits, and the nodes' own offset and misfits."""
    steps = torch.tensor((0, *nodes), dtype=torch.float64, device="cpu")
    powers = torch.vander(steps, 4, increasing=True)
    identity = torch.eye(len(steps), dtype=torch.float64, device="cpu")
    fit, without = torch.linalg.pinv(powers), torch.linalg.pinv(powers[1:])
    rows = [fit[1:2, 1:], (identity - powers @ fit)[:, 1:]]
    if min(nodes) > 0:
        rows += [without[:1], identity[1:, 1:] - powers[1:] @ without]
    return torch.cat(rows)


@cache
def exact_weights(nodes: tuple[float, ...], power: int = 1) -> tuple[float, ...]:
    """A coefficient of the polynomial through zero and all nodes, as weights of the changes."""
    weights = []
    for node in nodes:
        others = [-each for each in nodes if each != node]
        coefficient = sum(map(prod, combinations(others, len(nodes) - power)))
        weights.append(coefficient / (node * prod(node + each for each in others)))
    return tuple(weights)
