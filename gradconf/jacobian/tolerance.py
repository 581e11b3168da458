"""When two derivatives count as equal, and how much noise a pass may rest on."""

from math import inf, nan, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import DEFAULTS
from gradconf.oracles.differences import Differences
from gradconf.oracles.precision import MARGIN

# With no atol set, it is at most this share of a typical entry: torch's rtol, so that an entry
# near zero is held as tightly as its neighbours.
SCALED = 1e-3
GROSS = 0.01  # the least relative error that is held against what torch's rule would pass
FAINT = 1e-7  # of an output's largest derivative: less is usually an unconverged iteration
UNFELT = 1e-9  # of an output's value: a derivative that is less has saturated, and is left alone
RESOLVED = 0.005  # the most relative noise behind a pass; it keeps a fault of 5% ten errors away
# In spacings of its largest terms, the rounding of a gradient. A million terms give so much.
OWN_ROUNDING = 1000
REORDERED = 16  # spacings by which autograd's sums change with the order of their terms
RESIDUE = 10 * OWN_ROUNDING  # the same where they cancel, so that their size is only a guess


class Size(NamedTuple):
    """Of a block of the Jacobian. Zero where no slope stands clear of its error."""

    typical: float
    largest: float  # of any derivative of the output
    value: float  # the output's largest magnitude, over the inputs' if that is more than one


class Tolerance(NamedTuple):
    atol: float
    rtol: float
    follows_scale: bool  # nobody set atol

    @property
    def is_tight(self) -> bool:
        return self.atol < _USUAL.atol or self.rtol < _USUAL.rtol

    def torchs(self, magnitude: Tensor) -> Tensor:
        """A step that ends on a pole shows an infinite slope, which earns nothing."""
        return self.atol + self.rtol * magnitude.nan_to_num(nan, 0)

    def atol_for(self, size: Size, roundoff: float) -> float:
        return self._scaled(self.atol, size, roundoff) if self.follows_scale else self.atol

    def allowed(self, magnitude: Tensor, atol: float) -> Tensor:
        """How far an entry may be off, given the `atol_for` its block."""
        if atol == self.atol:
            return self.torchs(magnitude)
        return torch.minimum(self.torchs(magnitude), atol + max(self.rtol, GROSS) * magnitude)

    def blur(self, magnitude: Tensor, size: Size, differences: Differences) -> Tensor:
        """The largest error with which a slope can still pass."""
        roundoff = differences.own.roundoff
        allowed = self.allowed(magnitude, self.atol_for(size, roundoff))
        if self._is_tightened(size, roundoff):
            return allowed
        return allowed.maximum(_usual_blur(magnitude, size, differences))

    def excuses(
        self,
        distance: Tensor,
        error: Tensor,
        magnitude: Tensor,
        size: Size,
        differences: Differences,
    ) -> Tensor:
        """Where noise passes an entry under the defaults, and so under anything looser."""
        roundoff = differences.own.roundoff
        if self._is_tightened(size, roundoff):
            return torch.zeros_like(distance, dtype=torch.bool)
        blur = _usual_blur(magnitude, size, differences)
        usual = _USUAL.allowed(magnitude, _USUAL.atol_for(size, roundoff))
        limit = usual + MARGIN * error
        is_near = distance <= (limit.minimum(blur) if differences.own.is_double else limit)
        # The defaults leave a small gradient 1%, which a set atol of the same size does not.
        is_looser = self.allowed(magnitude, self.atol_for(size, roundoff)) >= usual
        return (error <= blur) & is_near & is_looser

    def _is_tightened(self, size: Size, roundoff: float) -> bool:
        """Whether someone asked for more than the defaults do, so that noise must not excuse it."""
        return self.atol < _USUAL.atol_for(size, roundoff) or self.rtol < _USUAL.rtol

    @staticmethod
    def _scaled(atol: float, size: Size, roundoff: float) -> float:
        if size.typical:
            return min(atol, max(SCALED * size.typical, FAINT * size.largest, UNFELT * size.value))
        return still_atol(atol, size.value, roundoff)


_USUAL = Tolerance(DEFAULTS["atol"], DEFAULTS["rtol"], follows_scale=True)


def _usual_blur(magnitude: Tensor, size: Size, differences: Differences) -> Tensor:
    """Single precision is held to its own scale, and float64 to torch's rule."""
    own, grain = differences.own, differences.precision
    allowed = _USUAL.allowed(magnitude, _USUAL.atol_for(size, own.roundoff))
    resolved = allowed.clamp(min=RESOLVED * (size.typical or 1))
    if not own.is_double:
        return resolved
    loose = _USUAL.torchs(magnitude).clamp(min=OWN_ROUNDING * grain.roundoff * size.typical)
    return loose if grain.is_double else torch.minimum(loose, resolved)


def still_atol(atol: float, value: float, roundoff: float) -> float:
    """For an output that does not move, whose value is all that tells of its scale.

    Terms of size one may have cancelled in it, and in its gradient leave their rounding.
    """
    return min(atol, max(atol * (value or 1), RESIDUE * roundoff))


def typical_entry(norm: float, rows: int, columns: int) -> float:
    """From the norm of a probe's slopes: exact for a diagonal block, a row or a column."""
    return norm / sqrt(max(rows, columns, 1)) if norm < inf else 0.0
