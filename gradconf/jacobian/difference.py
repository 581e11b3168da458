"""One probe's finite difference, and what its values say about its error."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from torch import Tensor

from gradconf.function.once import once
from gradconf.function.space import nonzeros
from gradconf.oracles.differences import combine

_APART = 16  # a kink leaves as much as the bend, within this factor for the draw of the weights
_STEEPENING = 4  # by which the ratio of the terms grows along the series of a tanh or a softmax
_FEW_ROUNDED = 0.01  # of the rows: only a step into the next power of two rounds a selected value
_NODES = {
    (2, False): (1.0, -1.0),
    (4, False): (1.0, -1.0, 0.5, -0.5),
    (2, True): (1.0, 0.5),
    (4, True): (1.0, 0.5, 0.75, 0.25),
}


class Step(NamedTuple):
    order: int
    reach: float
    is_one_sided: bool

    @property
    def nodes(self) -> tuple[float, ...]:
        return _NODES[self.order, self.is_one_sided]


@dataclass(eq=False)
class Difference:
    direction: Tensor
    slope: Tensor
    changes: list[Tensor]  # at the nodes
    step: Step

    @once
    def bend(self) -> float:
        return float(self._bends.norm())

    def is_curved(self, residual: float) -> bool:
        """Whether curvature may explain a residual. At a kink, all terms are about as large."""
        converges = self.step.order == 2 or self._terms[0] < self.bend / _STEEPENING
        return converges and residual < self.bend / _APART

    def is_kink(self, residual: float) -> bool:
        return residual <= self.bend * _APART and not self.is_curved(residual)

    @once
    def moved(self) -> int:
        return nonzeros(self.slope)

    def kinks_if_exact(self, fault: float) -> int:
        """The rows that met a kink, if the others are straight to the last digit, as in a sort."""
        bent, kinks = nonzeros(self._bends), nonzeros(self._bends >= fault)
        return kinks if bent - kinks < _FEW_ROUNDED * (self.moved - bent) else 0

    def truncations(self) -> dict[int, float]:
        """For each order, the error that curvature causes at this reach.

        That is the first term of the Taylor series that the order leaves out. The terms that the
        values do not give are taken to go on as the given ones do, which is good to a factor of two
        in the fourth order, and to some ten in the second.
        """
        step = self.step
        slope, bend = float(self.slope.norm()), self.bend
        if step.order == 2:
            third = bend * _ratio(bend, slope)
            fourth = third * _ratio(bend, slope)
        else:
            third, fourth = self._terms
        # Where rounding makes up the fourth term, the third says more.
        fifth = min(fourth * _ratio(third, bend), _STEEPENING * third * _ratio(third, slope))
        terms = {2: third, 4: fifth}
        return {n: size * abs(prod(_NODES[n, step.is_one_sided])) for n, size in terms.items()}

    @once
    def _terms(self) -> list[float]:
        """The third and the fourth of the Taylor series, where the bend is the second."""
        nodes, reach = self.step.nodes, self.step.reach
        return [float(combine(self.changes, nodes, reach, power).norm()) for power in (3, 4)]

    @once
    def _bends(self) -> Tensor:
        """For each row, how far the secant to the full reach is from the slope."""
        return (self.changes[0] / self.step.reach).sub_(self.slope).abs_()


def _ratio(later: float, earlier: float) -> float:
    return later / earlier if later < earlier else 1.0
