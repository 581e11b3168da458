"""The verdict on single entries of the Jacobian: torch's test first, then other steps."""

from math import inf

import torch
from torch import Tensor

from gradconf.numerics.diagnosis import Entry, diagnose
from gradconf.numerics.differences import Estimate, Ladder, column_at_eps, scales
from gradconf.numerics.failure import CheckFailed
from gradconf.numerics.modes import Mode, Reverse
from gradconf.numerics.tolerance import MARGIN, RESOLVED, Tolerance


class Judge:
    """Judges some rows, column by column. `scale` is the size of the Jacobian's large entries."""

    def __init__(self, mode: Mode, tolerance: Tolerance, rows: range, scale: float) -> None:
        self._mode = mode
        self._subject = mode.subject
        self._tolerance = tolerance
        self._rows = rows
        self._scale = scale

    def failures(self, columns: range, analytical: Tensor) -> list[CheckFailed]:
        """What is wrong among whole elements of one input; it stops at a wrong gradient."""
        subject, tolerance = self._subject, self._tolerance
        width = len(subject.inputs.place(columns.start).positions)
        if tolerance.free_step and not tolerance.is_half:
            doubted = torch.ones_like(analytical, dtype=torch.bool)
        else:
            at_eps = [column_at_eps(subject, column, tolerance.eps) for column in columns]
            numerical = torch.stack(at_eps, dim=1)[self._rows.start : self._rows.stop]
            allowed = tolerance.allowed(self._modulus(numerical, width))
            doubted = ~(self._modulus(analytical - numerical, width) <= allowed)
            if not doubted.any():
                return []
        found: list[CheckFailed] = []
        for first in doubted.any(0).view(-1, width).any(1).nonzero()[:, 0].mul(width).tolist():
            span = slice(first, first + width)
            if problem := self._settle(columns[span], analytical[:, span], doubted[:, span]):
                found.append(problem)
                if problem.cause == "wrong_gradient" or len(found) == 4:
                    break
        return found

    def _settle(self, element: range, analytical: Tensor, doubted: Tensor) -> CheckFailed | None:
        subject, tolerance = self._subject, self._tolerance
        point = subject.point[element.start : element.stop]
        scale = float(scales(point, tolerance).max())
        # A kink or a pole may be as near as the spacing of the numbers at this input.
        size = float(point.abs().nan_to_num(0, 0, 0).max()) or 1.0
        finest = max(2 * tolerance.roundoff * size, tolerance.roundoff**2) / scale
        for down_to in (inf, finest):
            ladders = [
                Ladder(subject, subject.inputs.unit(column) * scale, tolerance, self._rows, down_to)
                for column in element
            ]
            slopes, errors = zip(*(ladder.rungs() for ladder in ladders), strict=True)
            rungs = Estimate(torch.stack(slopes, -1) / scale, torch.stack(errors, -1) / scale)
            steps = ladders[0].steps[:-2, :, None] * (scale if "eps" in tolerance.chosen else 1)
            doubted = doubted & ~self._agreeing(analytical, rungs, steps, len(element))
            if not doubted.any():
                return None
        nearest = (analytical - rungs.least().slope).abs()
        worst = int(nearest.nan_to_num(inf, inf).masked_fill(~doubted, -1).argmax())
        row, offset = divmod(worst, len(element))
        # As in torch, a complex entry pairs the inputs in reverse mode and the outputs in forward.
        if isinstance(self._mode, Reverse):
            cells = [(row, each) for each in range(len(element))]
        else:
            place = subject.outputs.place(self._rows[row])
            cells = [(each - self._rows.start, offset) for each in place.positions]
        entry = Entry(
            rows=[self._rows[r] for r, _ in cells],
            columns=[element[c] for _, c in cells],
            analytical=torch.stack([analytical[r, c] for r, c in cells]),
            rungs=Estimate(*(torch.stack([t[:, r, c] for r, c in cells], -1) for t in rungs)),
            steps=ladders[0].steps[:, 0] * scale,
            left=torch.stack([ladders[c].left[:, r] for r, c in cells], -1) / scale,
            right=torch.stack([ladders[c].right[:, r] for r, c in cells], -1) / scale,
        )
        return diagnose(self._mode, tolerance, entry, self._floor)

    def _agreeing(self, analytical: Tensor, rungs: Estimate, steps: Tensor, width: int) -> Tensor:
        tolerance = self._tolerance
        error = self._modulus(rungs.error, width)
        allowed = self._floor + tolerance.rtol * self._modulus(rungs.slope, width)
        if tolerance.is_half:
            trusted = torch.zeros_like(error, dtype=torch.bool)
        elif tolerance.follows_noise:
            resolved = RESOLVED * (self._scale or 1.0)
            trusted = error <= (8 * error.amin(0)).clamp(max=resolved)
            allowed = allowed + MARGIN * error
        else:
            trusted = (error <= allowed) & ((steps <= tolerance.eps) | tolerance.free_step)
        return (trusted & (self._modulus(analytical - rungs.slope, width) <= allowed)).any(0)

    @property
    def _floor(self) -> float:
        """The absolute tolerance. Where we choose it, it never swamps a small Jacobian."""
        tolerance = self._tolerance
        if tolerance.follows_noise and self._scale:
            return min(tolerance.atol, tolerance.rtol * self._scale)
        return tolerance.atol

    def _modulus(self, block: Tensor, width: int) -> Tensor:
        """Absolute values, in which both halves of a complex entry get its modulus."""
        outputs = self._subject.outputs
        if isinstance(self._mode, Reverse):
            if width == 2:
                return block[..., 0::2].hypot(block[..., 1::2]).repeat_interleave(2, -1)
        elif outputs.is_complex:
            partners = outputs.partners[self._rows.start : self._rows.stop] - self._rows.start
            alone = partners == torch.arange(len(partners), device=partners.device)
            return block.hypot(block[..., partners, :].masked_fill(alone[:, None], 0))
        return block.abs()
