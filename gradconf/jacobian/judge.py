"""The verdict on single entries of the Jacobian: one difference first, then ladders of steps."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gradconf.function.space import largest
from gradconf.jacobian.doubt import Doubt
from gradconf.jacobian.hearing import Hearing
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import FAINT
from gradconf.jacobian.verdict import Verdict
from gradconf.oracles.precision import TORCH_STEP

_MOST_ROWS = 2**15  # in one ladder, to bound memory


class Judge:
    def __init__(self, jacobian: Jacobian, sizes: Sizes) -> None:
        self._jacobian = jacobian
        self._differences = jacobian.differences
        self._subject = jacobian.subject
        self._tolerance = sizes.tolerance
        self._sizes = sizes
        self._expected: dict[int, Tensor] = {}  # for each input whose columns are all known
        self.used_noise = False  # some entry passed only because its error was allowed for

    def entry(self, row: int, column: int) -> Verdict | None:
        __tracebackhide__ = True
        subject = self._subject
        rows, columns = subject.outputs.place(row).positions, subject.inputs.place(column).positions
        return next(self.failures(rows, columns, self._jacobian.entries(rows, columns)), None)

    def failures(self, rows: range, columns: range, analytical: Tensor) -> Iterator[Verdict]:
        """At most one for each output and each element in `columns`, which lie in one input."""
        __tracebackhide__ = True
        inputs, outputs = self._subject.inputs, self._subject.outputs
        numerical = self._at_one_step(rows, columns)
        # Every block is allowed this much, whatever its size turns out to be.
        least = min(self._tolerance.atol, FAINT * largest(analytical))
        is_plain = len(outputs.parts) == 1 and self._differences.inner is None
        if numerical is not None and is_plain and largest(analytical - numerical) <= least / 2:
            return  # the usual case, in a few operations
        width = len(inputs.place(columns.start).positions)
        for output, part in enumerate(outputs.parts):
            span = range(max(rows.start, part.start), min(rows.stop, part.stop))
            if not span:
                continue
            numbers = torch.arange(span.start, span.stop, device=analytical.device)
            own = slice(span.start - rows.start, span.stop - rows.start)
            given, found = analytical[own], None if numerical is None else numerical[own]
            least = min(self._tolerance.atol, FAINT * largest(given))
            if found is not None and self._match(given, found, numbers, width, least).all():
                continue
            size = self._sizes.of(output, inputs.part_at(columns.start))
            atol = self._tolerance.atol_for(size, self._differences.own.roundoff)
            doubted = torch.ones_like(given, dtype=torch.bool)
            if found is not None:
                doubted = ~self._match(given, found, numbers, width, atol)
            for first in doubted.any(0).view(-1, width).any(1).nonzero()[:, 0].mul(width).tolist():
                element = slice(first, first + width)
                for chunk in numbers[doubted[:, element].any(1)].split(_MOST_ROWS):
                    whole = torch.cat([chunk, outputs.partners(chunk)]).unique()
                    block = given[whole - span.start, element]
                    doubt = Doubt(self._jacobian, self._sizes, whole, columns[element], block, size)
                    if verdict := self._settle(doubt):
                        yield verdict
                        break

    def expected(self, input: int) -> tuple[Tensor, Tensor]:
        """An input's columns by central differences in float64, and what each entry is allowed."""
        __tracebackhide__ = True
        subject, part = self._subject, self._subject.inputs.parts[input]
        slopes = self._at_one_step(range(subject.outputs.size), range(part.start, part.stop))
        assert slopes is not None
        self._expected[input], allowed = slopes, slopes.abs()
        for output, own in enumerate(subject.outputs.parts):
            size = self._sizes.of(output, input)
            atol = self._tolerance.atol_for(size, self._differences.own.roundoff)
            allowed[own.start : own.stop] = self._tolerance.allowed(
                allowed[own.start : own.stop], atol
            )
        return slopes, allowed.mul_(subject.smallest_fault(1))

    def _at_one_step(self, rows: range, columns: range) -> Tensor | None:
        """Central differences, where one step can be trusted: in float64, or at a set eps."""
        __tracebackhide__ = True
        differences = self._differences
        if not differences.own.is_double and differences.eps is None:
            return None
        if (
            self._expected
            and (input := self._subject.inputs.part_at(columns.start)) in self._expected
        ):
            start = columns.start - self._subject.inputs.parts[input].start
            return self._expected[input][rows.start : rows.stop, start : start + len(columns)]
        step = differences.eps or differences.own.first_reach
        cramped = differences.room.cramped(step, columns)
        slopes = [
            differences.central(each, TORCH_STEP if cramped is not None and cramped[each] else step)
            for each in columns
        ]
        if not differences.has_one_step:  # which these differences may just have shown
            return None
        return torch.stack(slopes, dim=1).narrow(0, rows.start, len(rows))

    def _match(self, given: Tensor, found: Tensor, rows: Tensor, width: int, atol: float) -> Tensor:
        """Torch's test, unless a rounded term may have stood still during its step."""
        modulus, differences = self._jacobian.modulus, self._differences
        allowed = self._tolerance.allowed(modulus(found, rows, width), atol)
        matches = modulus(given - found, rows, width) <= allowed
        if differences.inner is not None:
            matches &= (
                differences.inner.noise[rows, None] / (2 * (differences.eps or TORCH_STEP))
                <= allowed
            )
        return matches

    def _settle(self, doubt: Doubt) -> Verdict | None:
        __tracebackhide__ = True
        verdict = Hearing(self._differences, doubt).settle(partial(self._passes_in_torch, doubt))
        self.used_noise |= doubt.used_noise
        return verdict

    def _passes_in_torch(self, doubt: Doubt) -> Tensor:
        """What is not confirmed to be wrong passes if it passes torch's test, at its own scale."""
        __tracebackhide__ = True
        differences = self._differences
        if not differences.own.is_double and differences.eps is None:
            return torch.zeros_like(doubt.analytical, dtype=torch.bool)
        step = differences.eps or TORCH_STEP
        found = torch.stack([differences.central(c, step)[doubt.rows] for c in doubt.columns], 1)
        return self._match(doubt.analytical, found, doubt.rows, len(doubt.columns), doubt.atol)
