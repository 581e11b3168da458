"""Entries that one difference has not confirmed, and how they compare with a slope."""

from math import inf

import torch
from torch import Tensor

from gradconf.config.fields import DEFAULTS
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import GROSS, OWN_ROUNDING, RESIDUE, UNFELT, Size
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
        excused &= ~self._is_drowned(error)
        self.used_noise |= bool((excused & (error > self.tolerance.torchs(magnitude))).any())
        return agrees | excused

    def differs(self, slopes: Estimate) -> Tensor:
        """By more than the tolerance, the noise, and autograd's own rounding."""
        own, grain, size = self._differences.own, self._differences.precision, self.block_size
        limit = self._limit(slopes)
        if not grain.is_double:
            # Where nothing moves, large terms may have cancelled exactly, but not in the gradient.
            limit += RESIDUE * own.roundoff * (size.typical or 1) * self._is_still(slopes)
            limit += MARGIN * grain.roundoff * self._sizes.of_rows(self.rows).slope[:, None]
        return (limit < inf) & (self.distance(slopes) > limit)

    def may_be_a_stair(self, slopes: Estimate) -> Tensor:
        """A row that crosses too few stairs to show them, where other steps or rows have."""
        differences = self._differences
        stair = differences.stairs[differences.subject.outputs.part_at(int(self.rows[0]))]
        dense = self._sizes.of_rows(self.rows).error
        if differences.precision.is_double:  # where plain rounding makes no wide stairs
            dense *= dense > OWN_ROUNDING * differences.spacing[self.rows] / differences.first_reach
        noise = dense[:, None] * self._is_still(slopes)
        noise += MARGIN**2 * stair / differences.precision.widest_reach
        return self.distance(slopes) <= self._limit(slopes) + noise

    def _limit(self, slopes: Estimate) -> Tensor:
        return self.allowed(slopes) + MARGIN * self.modulus(slopes.error)

    def _is_still(self, slopes: Estimate) -> Tensor:
        return self.modulus(slopes.slope) <= self.modulus(slopes.error)

    def _is_drowned(self, error: Tensor) -> Tensor:
        """Torch's atol excuses noise in float64, but not where that is all of a small function."""
        own, size = self._differences.own, self.block_size
        claimed = self.modulus(self.analytical)
        is_claimed = claimed > max(UNFELT * size.value, RESIDUE * own.roundoff)
        is_scaled = own.is_double and self.tolerance.follows_scale
        return is_claimed & (error > GROSS * claimed.clamp(min=size.typical)) & is_scaled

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
