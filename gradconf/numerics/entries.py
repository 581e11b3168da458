"""The verdict on single entries of the Jacobian: torch's test first, then other steps."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from gradconf.failure import CheckFailed
from gradconf.function.modes import Mode, Reverse
from gradconf.function.space import largest
from gradconf.numerics.diagnosis import Entry, diagnose
from gradconf.numerics.differences import Estimate, Ladder, column_at_eps, scales
from gradconf.numerics.tolerance import MARGIN, RESOLVED, Tolerance

_MOST_ROWS = 2**15  # in one ladder, to bound memory


class Judge:
    """Judges a block of the Jacobian. `scale` is the size of the Jacobian's large entries.

    As in torch, a complex entry pairs the inputs in reverse mode and the outputs in forward mode.
    """

    def __init__(self, mode: Mode, tolerance: Tolerance, scale: float) -> None:
        self._mode = mode
        self._subject = mode.subject
        self._tolerance = tolerance
        self._scale = scale
        self._atol = tolerance.atol
        if tolerance.follows_noise and scale:  # our own choice must not swamp a small Jacobian
            self._atol = min(tolerance.atol, tolerance.rtol * scale)

    def failures(self, rows: range, columns: range, analytical: Tensor) -> Iterator[CheckFailed]:
        """At most one for each element in `columns`, which lie in one input."""
        subject, tolerance = self._subject, self._tolerance
        numerical = None
        if tolerance.is_half or not tolerance.free_step:
            at_eps = [column_at_eps(subject, column, tolerance.eps) for column in columns]
            numerical = torch.stack(at_eps, dim=1).narrow(0, rows.start, len(rows))
            if largest(analytical - numerical) <= subject.smallest_fault(tolerance.atol):
                return  # the usual case, in one operation
        width = len(subject.inputs.place(columns.start).positions)
        numbers = torch.arange(rows.start, rows.stop, device=analytical.device)
        if numerical is None:
            doubted = torch.ones_like(analytical, dtype=torch.bool)
        else:
            allowed = tolerance.allowed(self._modulus(numerical, numbers, width))
            doubted = ~(self._modulus(analytical - numerical, numbers, width) <= allowed)
        for first in doubted.any(0).view(-1, width).any(1).nonzero()[:, 0].mul(width).tolist():
            span = slice(first, first + width)
            for chunk in numbers[doubted[:, span].any(1)].split(_MOST_ROWS):
                whole = torch.cat([chunk, subject.outputs.partners[chunk]]).unique()
                block = (whole - rows.start, span)
                if problem := self._settle(whole, columns[span], analytical[block], doubted[block]):
                    yield problem
                    break

    def _settle(
        self, rows: Tensor, element: range, analytical: Tensor, doubted: Tensor
    ) -> CheckFailed | None:
        subject, tolerance = self._subject, self._tolerance
        point = subject.point[element.start : element.stop]
        scale = float(scales(point, tolerance).max())
        # A kink or a pole may be as near as the spacing of the numbers at this input.
        size = float(point.abs().nan_to_num(0, 0, 0).max()) or 1.0
        finest = max(2 * tolerance.roundoff * size, tolerance.roundoff**2) / scale

        def joined(estimates: list[Estimate]) -> Estimate:
            return Estimate(
                *(torch.stack(each, -1) / scale for each in zip(*estimates, strict=True))
            )

        for down_to in (inf, finest):
            ladders = [
                Ladder(subject, subject.inputs.unit(column) * scale, tolerance, rows, down_to)
                for column in element
            ]
            steps = ladders[0].steps[:-2, :, None] * (scale if "eps" in tolerance.chosen else 1)
            rungs = joined([ladder.rungs() for ladder in ladders])
            doubted = doubted & ~self._agreeing(rows, analytical, rungs, steps)
            if doubted.any():
                sides = joined([ladder.clean_side() for ladder in ladders])
                doubted &= ~self._agreeing(rows, analytical, sides, steps)
            if doubted.any() and tolerance.free_step:
                # Torch's own test, skipped here, accepts the mean of the slopes at a kink.
                means = joined([ladder.rungs(mind_kinks=False) for ladder in ladders])
                doubted &= ~self._agreeing(rows, analytical, means, steps)
            if not doubted.any():
                return None

        distance = (analytical - rungs.least().slope).abs().nan_to_num(inf, inf)
        row, offset = divmod(int(distance.masked_fill(~doubted, -1).argmax()), len(element))
        if isinstance(self._mode, Reverse):
            cells = [(row, each) for each in range(len(element))]
        else:
            positions = subject.outputs.place(int(rows[row])).positions
            cells = [(row + each - int(rows[row]), offset) for each in positions]
        entry = Entry(
            rows=[int(rows[r]) for r, _ in cells],
            columns=[element[c] for _, c in cells],
            analytical=torch.stack([analytical[r, c] for r, c in cells]),
            rungs=Estimate(*(torch.stack([t[:, r, c] for r, c in cells], -1) for t in rungs)),
            steps=ladders[0].steps[:, 0] * scale,
            left=torch.stack([ladders[c].left[:, r] for r, c in cells], -1) / scale,
            right=torch.stack([ladders[c].right[:, r] for r, c in cells], -1) / scale,
        )
        return diagnose(self._mode, tolerance, entry, self._atol)

    def _agreeing(self, rows: Tensor, analytical: Tensor, rungs: Estimate, steps: Tensor) -> Tensor:
        tolerance, width = self._tolerance, analytical.shape[1]
        error = self._modulus(rungs.error, rows, width)
        allowed = self._atol + tolerance.rtol * self._modulus(rungs.slope, rows, width)
        if tolerance.is_half:
            trusted = torch.zeros_like(error, dtype=torch.bool)
        elif tolerance.follows_noise:
            trusted = error <= (8 * error.amin(0)).clamp(max=RESOLVED * (self._scale or 1.0))
            allowed = allowed + MARGIN * error
        else:
            permitted = (steps <= tolerance.eps) | tolerance.free_step
            if "eps" not in tolerance.chosen:  # a larger step may escape the rounding of the values
                values = self._modulus(self._subject.value[rows, None], rows, 1)
                permitted = permitted | (error * steps <= 1000 * tolerance.roundoff * values)
            trusted = (error <= allowed) & permitted
        return (trusted & (self._modulus(analytical - rungs.slope, rows, width) <= allowed)).any(0)

    def _modulus(self, block: Tensor, rows: Tensor, width: int) -> Tensor:
        """Absolute values, in which both halves of a complex entry get its modulus."""
        outputs = self._subject.outputs
        if isinstance(self._mode, Reverse):
            if width == 2:
                return block[..., 0::2].hypot(block[..., 1::2]).repeat_interleave(2, -1)
        elif outputs.is_complex:
            shift = outputs.partners[rows] - rows
            partners = torch.arange(len(rows), device=rows.device) + shift
            return block.hypot(block[..., partners, :].masked_fill(shift[:, None] == 0, 0))
        return block.abs()
