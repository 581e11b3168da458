"""Entries that one difference has not confirmed, and how they compare with a slope."""

from math import inf

import torch
from torch import Tensor

from gradconf.config.fields import DEFAULTS
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import OWN_ROUNDING, Size
from gradconf.jacobian.verdict import Entry, Shown, Verdict
from gradconf.oracles.precision import MARGIN
from gradconf.oracles.stencils import Estimate


class Doubt:
    """Rows of one output, and the one or two columns of one input element."""

    def __init__(
        self,
        jacobian: Jacobian,
        sizes: Sizes,
        rows: Tensor,
        columns: range,
        analytical: Tensor,
        block_size: Size,
    ) -> None:
        self._jacobian = jacobian
        self._differences = jacobian.differences
        self._sizes = sizes
        self.tolerance = sizes.tolerance
        self.rows = rows
        self.columns = columns
        self.analytical = analytical
        self.block_size = block_size
        self.atol = self.tolerance.atol_for(block_size, self._differences.own.roundoff)
        self.used_noise = False  # some entry passed only because its error was allowed for

    def modulus(self, block: Tensor) -> Tensor:
        return self._jacobian.modulus(block, self.rows, len(self.columns))

    def distance(self, slopes: Estimate) -> Tensor:
        return self.modulus(self.analytical - slopes.slope).nan_to_num_(inf, inf)

    def allowed(self, slopes: Estimate) -> Tensor:
        return self.tolerance.allowed(self.modulus(slopes.slope), self.atol)

    def agrees(self, slopes: Estimate) -> Tensor:
        error, magnitude = self.modulus(slopes.error), self.modulus(slopes.slope)
        distance = self.distance(slopes)
        agrees = torch.maximum(distance, error) <= self.tolerance.allowed(magnitude, self.atol)
        if agrees.all():
            return agrees
        if self.tolerance.is_tight:  # no rounding can meet atol=0, but an exact zero does
            agrees |= (distance == 0) & (error <= DEFAULTS["atol"])
        excused = self.tolerance.excuses(
            distance, error, magnitude, self.block_size, self._differences
        )
        self.used_noise |= bool((excused & (error > self.tolerance.torchs(magnitude))).any())
        return agrees | excused

    def differs(self, slopes: Estimate) -> Tensor:
        """Beyond doubt: by more than the tolerance, the noise, and autograd's own rounding."""
        own, grain, size = self._differences.own, self._differences.precision, self.block_size
        limit = self.allowed(slopes) + MARGIN * self.modulus(slopes.error)
        is_still = self.modulus(slopes.slope) <= self.modulus(slopes.error)
        steepest, noise = (each[:, None] for each in self._sizes.of_rows(self.rows))
        limit += noise * is_still  # a row that dense directions show to be rounded may stand still
        if not grain.is_double:
            # Where nothing moves, large terms may have cancelled exactly, but not in the gradient.
            limit += 10 * OWN_ROUNDING * own.roundoff * (size.typical or 1) * is_still
            limit += MARGIN * grain.roundoff * steepest
        return (limit < inf) & (self.distance(slopes) > limit)

    def verdict(
        self,
        shown: Shown,
        among: Tensor,
        distance: Tensor,
        best: Estimate,
        *sides: Estimate,
    ) -> Verdict:
        row, offset = divmod(int(distance.masked_fill(~among, -1).argmax()), len(self.columns))
        position = int(self.rows[row])
        cells = self._jacobian.cells(position, self.columns[offset])

        def values(block: Tensor) -> list[float]:
            return [float(block[row + r - position, c - self.columns.start]) for r, c in cells]

        error = float(self.modulus(best.error)[row, offset])
        allowed = float(self.allowed(best)[row, offset])
        left, right = (values(each.slope.where(each.error < inf, torch.nan)) for each in sides)
        given, found = values(self.analytical), values(best.slope)
        return Verdict(shown, Entry(cells, given, found, error, allowed, self.atol, left, right))
