"""When two derivatives count as equal."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.space import largest

MARGIN = 4  # an error estimate is multiplied by this before anything is concluded from it
RESOLVED = 0.005  # the greatest relative error at which a single-precision difference can pass


class Tolerance(NamedTuple):
    eps: float
    atol: float
    rtol: float
    nondet_tol: float
    dtype: torch.dtype
    chosen: frozenset[str]  # the names among eps, atol and rtol that someone set

    @property
    def roundoff(self) -> float:
        return torch.finfo(self.dtype).eps

    @property
    def is_double(self) -> bool:
        return self.dtype in (torch.float64, torch.complex128)

    @property
    def is_half(self) -> bool:
        return self.roundoff > 1e-6

    @property
    def follows_noise(self) -> bool:
        """Whether the measured noise widens the tolerance: only in single precision, unasked."""
        return not (self.is_double or self.is_half or self.chosen)

    @property
    def free_step(self) -> bool:
        """Whether a step above `eps` may pass an entry."""
        return not self.is_double and "eps" not in self.chosen

    def allowed(self, magnitude: Tensor) -> Tensor:
        return self.atol + self.rtol * magnitude

    def between_runs(self, expected: Tensor, *, tight: bool) -> Tensor:
        """How far two computations of the same numbers may differ. `tight` is `allclose`."""
        size = expected.abs().nan_to_num(0, 0, 0)
        if tight and self.is_double:
            return 1e-8 + 1e-5 * size + self.nondet_tol
        # Another order of summation moves small elements by the rounding of the large ones.
        rounding = min(1000 * self.roundoff, 0.05) * largest(size)
        return self.allowed(size) + (rounding + self.nondet_tol)
