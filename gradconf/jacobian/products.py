"""The vectors with which a mode is compared to a twin, and their products with the Jacobian.

Both are lists of tensors in their own dtypes: float64 copies would cost more than a kernel does.
"""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradconf.function.draws import Draws, spot
from gradconf.function.modes import Mode, Reverse
from gradconf.function.space import Part, Space, copy_of, is_strided, largest
from gradconf.function.subject import Subject
from gradconf.function.twin import Twin
from gradconf.jacobian.linearity import sparse_piece

_SMALL = 2**20  # elements; torch could check no more, and the sparse pass finds the same shortcuts
_MOST_ALONE = 16  # tensors that get a pass of their own, which keeps the work linear

Kind = Literal["output", "gradient", "tangent"]
Tensors = list[Tensor]


class WrongEntry(NamedTuple):
    row: int
    column: int
    actual: float
    truth: float
    neighbours: float  # the largest true entry that the same pass gives


class Product:
    """A mode's product with the Jacobian: it takes a vector over `span`, and gives `parts`."""

    def __init__(self, subject: Subject, mode: Mode, columns: range) -> None:
        self._subject, self._mode, self._columns = subject, mode, columns
        self._draws = Draws(subject.inputs.device, stream=5)
        self.kind: Kind = "gradient" if isinstance(mode, Reverse) else "tangent"
        if isinstance(mode, Reverse):
            self.source, self.span = subject.outputs, range(subject.outputs.size)
            self.parts = [each for each in subject.inputs.parts if each.start in columns]
        else:
            self.source, self.span, self.parts = subject.inputs, columns, subject.outputs.parts

    def draw(self, scale: float = 1) -> Tensors:
        return self.source.split(self._draws.direction(self.source, self.span) * scale)

    def first(self) -> tuple[Tensors, Tensors]:
        """A dense vector and its product: in reverse mode, the very first backward pass."""
        __tracebackhide__ = True
        if isinstance(self._mode, Reverse):
            return self._mode.cotangents(), self._gradients(self._subject, self._mode.opening)
        vector = self.draw()
        return vector, self.actual(vector)

    def specials(self, dense: Tensors) -> Iterator[tuple[str, Tensors]]:
        """No dense vector reaches code that treats zeros or signs specially."""
        if len(self.span) > 1:
            yield "sparse", [*map(_sparse, dense)]
        if len(self.span) <= _SMALL:
            source, position = self.source, spot(self.span)
            weight = -source.flatten(dense)[position]
            yield "one-hot", source.split(source.unit(position).mul_(weight))

    def alone(self, vector: Tensors) -> Iterator[tuple[str, Tensors]]:
        """Each tensor's stretch of a vector, which a larger one may have drowned."""
        every = self.source.parts
        parts = [part for part in every if part.size and part.start in self.span]
        for part in parts[:: ceil(len(parts) / _MOST_ALONE)] if len(parts) > 1 else ():
            pairs = zip(every, vector, strict=True)
            yield part.path, [each if p is part else torch.zeros_like(each) for p, each in pairs]

    def actual(self, vector: Tensors, alone: str = "") -> Tensors:
        """`alone` may be the path of the one output that takes part."""
        __tracebackhide__ = True
        if not isinstance(self._mode, Reverse):
            return pieces(self.parts, self._mode.product(self.source.flatten(vector)))
        results = self._mode.graph()
        used = [n for n, part in enumerate(self.source.parts) if part.path == alone]
        numbers = used or range(len(results))
        cotangents = [vector[n].clone() for n in numbers]  # a faulty backward may write to them
        found = self._subject.pull_back([results[n] for n in numbers], cotangents)
        return self._new_gradients(self._subject, found)

    def of(self, twin: Twin, vector: Tensors) -> Tensors:
        __tracebackhide__ = True
        if self.kind == "gradient":
            return self._new_gradients(twin.subject, twin.pull_back(vector))
        return pieces(self.parts, twin.push(self.source.flatten(vector)))

    def entry_behind(self, twin: Twin, dense: Tensors, number: int, offset: int) -> WrongEntry:
        """Halve the vector down to the entry that adds most to the error at one place of a part."""
        __tracebackhide__ = True

        def both(piece: Tensor) -> tuple[Tensor, Tensor]:
            given = self.source.split(piece)
            actual, truth = (e[number] for e in (self.actual(given), self.of(twin, given)))
            return flat([actual]), flat([truth])

        def difference(span: range) -> float:
            piece = torch.zeros_like(vector)
            piece[span.start : span.stop] = vector[span.start : span.stop]
            actual, truth = both(piece)
            return abs(float(actual[offset] - truth[offset]))

        vector, span = self.source.flatten(dense), self.span
        while len(span) > 1:
            span = max(span[: len(span) // 2], span[len(span) // 2 :], key=difference)
        target = self.parts[number].start + offset
        row, column = (span[0], target) if self.kind == "gradient" else (target, span[0])
        actual, truth = both(self.source.unit(span[0]))
        neighbours = largest(truth.nan_to_num(0, 0, 0))
        return WrongEntry(row, column, float(actual[offset]), float(truth[offset]), neighbours)

    def _new_gradients(self, subject: Subject, found: Sequence[Tensor | None]) -> Tensors:
        found = subject.counted(found)
        if subject.binding.functions:  # one may return a workspace, which its next pass overwrites
            found = [None if each is None else copy_of(each) for each in found]
        return self._gradients(subject, found)

    def _gradients(self, subject: Subject, found: Sequence[Tensor | None]) -> Tensors:
        every = zip(subject.inputs.parts, comparable(subject.inputs, found), strict=True)
        return [each for part, each in every if part.start in self._columns]


def _sparse(tensor: Tensor) -> Tensor:
    """In its own dtype where that has arithmetic, since a wider copy costs as much as a pass."""
    values = tensor.to(torch.complex64).real if tensor.is_complex() else tensor
    values = (values if values.itemsize > 1 else values.float()).ravel()
    return sparse_piece(values, range(len(values))).to(tensor.dtype).view(tensor.shape)


def comparable(space: Space, tensors: Sequence[Tensor | None]) -> Tensors:
    """The tensors themselves if they are plain ones, and otherwise their pieces of a vector."""
    pairs = zip(space.parts, tensors, strict=True)
    plain = [each for part, each in pairs if each is not None and _is_plain(each, part, space)]
    return plain if len(plain) == len(tensors) else pieces(space.parts, space.flatten(tensors))


def _is_plain(tensor: Tensor, part: Part, space: Space) -> bool:
    if type(tensor) is not Tensor or not is_strided(tensor) or tensor.requires_grad:
        return False
    has_arithmetic = part.dtype.itemsize > 1 and part.dtype is not torch.complex32
    is_alike = (tensor.shape, tensor.dtype) == (part.shape, part.dtype)
    return has_arithmetic and is_alike and tensor.device == space.device


def pieces(parts: Sequence[Part], vector: Tensor) -> Tensors:
    """Each tensor in its shape, but with all the digits of the vector."""
    wide = [part._replace(dtype=_wide(part), device=vector.device) for part in parts]
    return [p.shaped(vector[p.start : p.stop]) for p in wide]


def flat(tensors: Tensors) -> Tensor:
    """The reverse of `pieces`."""
    real = (torch.view_as_real(e.resolve_conj()) if e.is_complex() else e for e in tensors)
    return torch.cat([each.reshape(-1).double() for each in real])


def _wide(part: Part) -> torch.dtype:
    return torch.complex128 if part.dtype.is_complex else torch.float64
