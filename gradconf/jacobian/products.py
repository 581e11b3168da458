"""The vectors with which a mode is compared to a twin, and their products with the Jacobian."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradconf.function.draws import Draws, spot
from gradconf.function.modes import Mode, Reverse
from gradconf.function.space import Part, largest
from gradconf.function.subject import Subject
from gradconf.function.twin import Twin

_SPARSE = 0.75  # draws above it are a quarter of all
_SMALL = 2**20  # elements, up to which passes are cheap beside the rest of a test
_MOST_ALONE = 16  # tensors that get a pass of their own, which keeps the work linear

Kind = Literal["output", "gradient", "tangent"]


class WrongEntry(NamedTuple):
    row: int
    column: int
    actual: float
    truth: float


class Product:
    """A mode's product with the Jacobian: it takes a vector over `span`, and gives `parts`."""

    def __init__(self, subject: Subject, mode: Mode, columns: range) -> None:
        self._mode = mode
        self._draws = Draws(subject.inputs.device, stream=5)
        self.kind: Kind = "gradient" if isinstance(mode, Reverse) else "tangent"
        if isinstance(mode, Reverse):
            self.source, self.span = subject.outputs, range(subject.outputs.size)
            self.parts = [each for each in subject.inputs.parts if each.start in columns]
        else:
            self.source, self.span, self.parts = subject.inputs, columns, subject.outputs.parts

    def draw(self) -> Tensor:
        return self._draws.direction(self.source, self.span)

    def rounded(self, vector: Tensor) -> Tensor:
        """As the function gets it, so that the twin gets the same."""
        return self.source.flatten(self.source.split(vector))

    def first(self) -> tuple[Tensor, Tensor]:
        """A dense vector and its product: in reverse mode, the very first backward pass."""
        __tracebackhide__ = True
        if isinstance(self._mode, Reverse):
            weights, gradient = self._mode.first
            return self.rounded(weights), gradient
        vector = self.rounded(self.draw())
        return vector, self.actual(vector)

    def specials(self, vector: Tensor) -> Iterator[tuple[str, Tensor]]:
        """No dense vector reaches code that treats zeros or signs specially."""
        position = spot(self.span)
        if len(self.span) > 1:
            yield "sparse", vector.where(vector > _SPARSE * largest(vector), 0).neg_()
        if len(self.span) <= _SMALL:
            yield "one-hot", self.source.unit(position).mul_(-vector[position])

    def alone(self, vector: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each tensor's stretch of a vector, which a larger one may have drowned."""
        parts = [part for part in self.source.parts if part.size and part.start in self.span]
        for part in parts[:: ceil(len(parts) / _MOST_ALONE)] if len(parts) > 1 else ():
            yield part.path, _only(vector, range(part.start, part.stop))

    def actual(self, vector: Tensor, alone: str = "") -> Tensor:
        """`alone` may be the path of the one output that takes part."""
        __tracebackhide__ = True
        if not isinstance(self._mode, Reverse):
            return self._mode.product(vector)
        for number, part in enumerate(self.source.parts):
            if part.path == alone:
                return self._mode.product(number, self.source.of(part, vector))
        return self._mode.pull(vector)

    def of(self, twin: Twin, vector: Tensor) -> Tensor:
        __tracebackhide__ = True
        return twin.pull(vector) if self.kind == "gradient" else twin.push(vector)

    def entry_behind(self, twin: Twin, vector: Tensor, target: int) -> WrongEntry:
        """Halve the vector down to the entry that adds most to the error at one position."""
        __tracebackhide__ = True

        def both(piece: Tensor) -> tuple[float, float]:
            actual, truth = self.actual(piece), self.of(twin, piece)
            return float(actual[target]), float(truth[target])

        def difference(span: range) -> float:
            actual, truth = both(_only(vector, span))
            return abs(actual - truth)

        span = self.span
        while len(span) > 1:
            span = max(span[: len(span) // 2], span[len(span) // 2 :], key=difference)
        row, column = (span[0], target) if self.kind == "gradient" else (target, span[0])
        return WrongEntry(row, column, *both(self.source.unit(span[0])))


def _only(vector: Tensor, span: range) -> Tensor:
    piece = torch.zeros_like(vector)
    piece[span.start : span.stop] = vector[span.start : span.stop]
    return piece


def pieces(parts: Sequence[Part], vector: Tensor) -> list[Tensor]:
    """Each tensor in its shape, but with all the digits of the vector."""
    wide = [part._replace(dtype=_plain(part), device=vector.device) for part in parts]
    return [p.shaped(vector[p.start : p.stop]) for p in wide]


def _plain(part: Part) -> torch.dtype:
    return torch.complex128 if part.dtype.is_complex else torch.float64
