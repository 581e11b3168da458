"""Autograd's Jacobian as forward mode reaches it, by columns."""

from collections.abc import Callable, Iterator
from math import inf

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.modes import Forward
from gradconf.jacobian.modes import QUIET, SUSPECT, Apply, ByRows, Jacobian, Probe, Residual, Tester
from gradconf.jacobian.progress import with_progress
from gradconf.oracles.differences import Differences


class ByColumns(Jacobian):
    """`guide` is reverse mode, once that has been found right."""

    side, vector_name, product_name = "output", "the inputs' tangent", "tangent"

    def __init__(self, forward: Forward, differences: Differences, guide: ByRows | None) -> None:
        super().__init__(differences)
        self._forward = forward
        self._guide = guide
        self._last: tuple[Tensor, Tensor] | None = None
        self.source, self.target = self.subject.inputs, self.subject.outputs

    def apply(self, vector: Tensor) -> Tensor:
        __tracebackhide__ = True
        return self._kept(self._forward.product(vector))

    def between(self, weights: Tensor, direction: Tensor) -> Tensor:
        return weights.dot(self.apply(direction))

    def sample(self, columns: range) -> tuple[Tensor, Tensor]:
        __tracebackhide__ = True
        if self._last is None:
            direction = Draws(self.source.device).direction(self.source, columns)
            self._last = direction, self.apply(direction)
        return self._last

    def span(self, columns: range) -> range:
        return columns

    def tester(self, draws: Draws | None, emphasis: Tensor | None, apply: Apply) -> Tester:
        def weighted(rows: Tensor) -> Tensor:
            return rows if emphasis is None else rows * emphasis

        def analytical(direction: Tensor) -> Tensor:
            __tracebackhide__ = True
            tangent = apply(direction)
            self._last = self._last or (direction, tangent)
            return weighted(tangent)

        return Tester(analytical, weighted)

    def residuals(self, probe: Probe, usable: Tensor) -> Iterator[Residual]:
        __tracebackhide__ = True
        slope, error = probe.estimate
        sizes = self.apply(probe.direction).sub_(slope).div_(probe.unit).nan_to_num_(inf, inf, inf)
        sizes, error = sizes.masked_fill_(~usable, 0), (error / probe.unit).masked_fill_(~usable, 0)
        together = abs(float(probe.weights.dot(sizes)))
        sizes.abs_()
        # Each row has only its own few residuals for an error, and the worst of many is taken.
        for row in ((sizes - 2 * SUSPECT * error).argmax(), sizes.argmax()):
            yield Residual(row[None], float(sizes[row]), 2 * float(error[row]))
        if together > SUSPECT * (noise := float(error.norm())):
            yield Residual((sizes / (error + QUIET)).argmax()[None], together, noise)

    def along(self, row: int) -> Callable[[Tensor], float]:
        return lambda direction: float(self.apply(direction)[row])

    def entries(self, rows: range, columns: range) -> Tensor:
        __tracebackhide__ = True
        found = self.subject.value.new_empty((len(rows), len(columns)))
        for column in with_progress(columns, "forward passes"):
            entries = self.apply(self.source.unit(column)).narrow(0, rows.start, len(rows))
            found.select(1, column - columns.start).copy_(entries)
        return found

    def times(self, matrix: Tensor, vector: Tensor, columns: range) -> tuple[Tensor, range]:
        return matrix @ vector[columns.start : columns.stop], range(self.target.size)

    def modulus(self, block: Tensor, rows: Tensor, width: int) -> Tensor:
        if not self.target.is_complex:
            return block.abs()
        shift = self.target.partners(rows) - rows
        partners = torch.arange(len(rows), device=rows.device) + shift
        return block.hypot(block[partners].masked_fill(shift[:, None] == 0, 0))

    def cells(self, row: int, column: int) -> list[tuple[int, int]]:
        return [(each, column) for each in self.target.place(row).positions]

    def by_rows(self) -> ByRows | None:
        return self._guide
