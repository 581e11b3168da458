"""From a direction along which something differs, down to one entry, by halving."""

from collections.abc import Callable
from math import inf, isnan

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.modes import Mode, Reverse
from gradconf.function.subject import Subject
from gradconf.numerics.careful import Measured
from gradconf.numerics.differences import Ladder, Stencil
from gradconf.numerics.tolerance import Tolerance


def locate(
    mode: Mode, tolerance: Tolerance, columns: range, suspect: Measured, rows: Tensor
) -> tuple[int, int]:
    """The row and column that the residual leads to. Nothing is confirmed yet."""
    __tracebackhide__ = True
    row = _find_row(mode, suspect, rows) if isinstance(mode, Reverse) else int(rows[0])
    return row, locate_column(mode, tolerance, columns, suspect.direction, row)


def locate_kink(
    subject: Subject, tolerance: Tolerance, columns: range, direction: Tensor, row: int
) -> int:
    """The column along which the one-sided slopes of a row differ most."""
    step = 2.0**-27 if tolerance.is_double else 2.0**-13

    def gap(span: range) -> float:
        ahead, behind = subject.around(_only(direction, span), (step, -step))
        return float(ahead[row] + behind[row] - 2 * subject.value[row])

    return _halve(columns, gap)


def _only(direction: Tensor, span: range) -> Tensor:
    part = torch.zeros_like(direction)
    part[span.start : span.stop] = direction[span.start : span.stop]
    return part


def _find_row(mode: Reverse, suspect: Measured, rows: Tensor) -> int:
    outputs = mode.subject.outputs
    output = outputs.part_at(int(rows[0]))
    part = outputs.parts[output]
    values = Draws(outputs.device).vector(len(rows))

    def residual(span: range) -> float:
        chosen, given = rows[span.start : span.stop], values[span.start : span.stop]
        weights = outputs.zeros(part.size)
        weights[chosen - part.start] = given
        analytical = mode.product(output, weights).dot(suspect.direction)
        return float(analytical - given.dot(suspect.estimate.slope[chosen]))

    return int(rows[_halve(range(len(rows)), residual)])


def locate_column(
    mode: Mode, tolerance: Tolerance, columns: range, direction: Tensor, row: int
) -> int:
    subject = mode.subject
    gradient = mode.row(row) if isinstance(mode, Reverse) else None
    if gradient is not None and not gradient[columns.start : columns.stop].isfinite().all():
        return columns[int((~gradient[columns.start : columns.stop].isfinite()).nonzero()[0])]
    ladder = Ladder(subject, direction, tolerance, range(row, row + 1))
    stencil = Stencil(float(ladder.steps[ladder.rungs().error.argmin()]), points=4)

    def residual(span: range) -> float:
        part = _only(direction, span)
        if isinstance(mode, Reverse):
            assert gradient is not None
            analytical = gradient[span.start : span.stop].dot(part[span.start : span.stop])
        else:
            analytical = mode.product(part)[row]
        return float(analytical - stencil.slope(subject, part)[0][row])

    return _halve(columns, residual)


def _halve(span: range, residual: Callable[[range], float]) -> int:
    def size(half: range) -> float:
        found = residual(half)
        return inf if isnan(found) else abs(found)

    while len(span) > 1:
        middle = len(span) // 2
        span = max(span[:middle], span[middle:], key=size)
    return span[0]
