"""Several tensors as one real float64 vector. A complex element takes two places."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# Elements of inputs and outputs together. Up to torch's grain size, the CPU does an operation on
# one thread in microseconds, and no branch on a result waits for a device.
LARGEST_ON_THE_HOST = 2**15
CPU = torch.device("cpu")


class Part(NamedTuple):
    """One tensor's stretch of the vector."""

    path: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    start: int
    stop: int
    size: int
    is_plain: bool  # in the dtype and on the device of the vector

    def shaped(self, flat: Tensor) -> Tensor:
        """A vector of this part's size as its tensor. May share the vector's memory."""
        if not (self.is_plain and flat.dtype is self.dtype):
            flat = torch.complex(flat[0::2], flat[1::2]) if self.dtype.is_complex else flat
            flat = flat.to(self.dtype).to(self.device)  # which may have no float64
        return flat if len(self.shape) == 1 else flat.view(*self.shape or ((),))


class Place(NamedTuple):
    """The element that a position in the vector belongs to."""

    path: str
    element: tuple[int, ...]
    positions: range  # two for a complex element


class Space:
    def __init__(self, paths: Sequence[str], tensors: Sequence[Tensor], device: torch.device):
        self.device = device
        self.parts: list[Part] = []
        self.size, self.is_complex = 0, False
        for path, tensor in zip(paths, tensors, strict=True):
            start, dtype, own = self.size, tensor.dtype, tensor.device
            size = tensor.numel() * (2 if dtype.is_complex else 1)
            self.size += size
            self.is_complex |= dtype.is_complex
            is_plain = dtype is torch.float64 and own == device
            self.parts.append(
                Part(path, tensor.shape, dtype, own, start, self.size, size, is_plain)
            )

    def zeros(self, size: int | None = None) -> Tensor:
        size = self.size if size is None else size
        return torch.zeros(size, dtype=torch.float64, device=self.device)

    def unit(self, position: int) -> Tensor:
        vector = self.zeros()
        vector[position].fill_(1)
        return vector

    def flatten(self, tensors: Sequence[Tensor | None], *, may_share: bool = False) -> Tensor:
        """A new vector, with zeros for `None`."""
        if len(self.parts) == 1 and (tensor := tensors[0]) is not None:
            piece = self._piece(tensor, self.parts[0])
            if may_share or tensor.dtype.to_real() is not torch.float64:  # widening made a copy
                return piece
            return piece.clone()
        pieces = [
            self.zeros(part.size) if tensor is None else self._piece(tensor, part)
            for part, tensor in zip(self.parts, tensors, strict=True)
        ]
        return torch.cat(pieces) if pieces else self.zeros()

    def split(self, flat: Tensor) -> list[Tensor]:
        if len(self.parts) == 1:
            return [self.parts[0].shaped(flat)]
        pieces = flat.split_with_sizes([part.size for part in self.parts])
        return list(map(Part.shaped, self.parts, pieces))

    def of(self, part: Part, flat: Tensor) -> Tensor:
        return flat if part.size == self.size else flat[part.start : part.stop]

    def part_at(self, position: int) -> int:
        return bisect_right(self.parts, position, key=lambda part: part.stop)

    def place(self, position: int) -> Place:
        part = self.parts[self.part_at(position)]
        width = 2 if part.dtype.is_complex else 1
        offset = (position - part.start) // width
        first = part.start + offset * width
        return Place(part.path, unravel(offset, part.shape), range(first, first + width))

    def partners(self, positions: Tensor) -> Tensor:
        """For each position, the other half of its complex element; itself for a real one."""
        for part in self.parts:
            if part.dtype.is_complex:
                is_inside = (part.start <= positions) & (positions < part.stop)
                other = (positions - part.start).bitwise_xor_(1).add_(part.start)
                positions = other.where(is_inside, positions)
        return positions

    def _piece(self, tensor: Tensor, part: Part) -> Tensor:
        tensor = dense(tensor)
        if part.is_plain and type(tensor) is Tensor and tensor.dtype is torch.float64:
            return tensor if tensor.ndim == 1 else tensor.ravel()
        if tensor.device != self.device:
            tensor = tensor.to(self.device)
        if part.dtype.is_complex:
            tensor = torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
        if tensor.dtype is not torch.float64:
            tensor = tensor.real.to(torch.float64)
        if type(tensor) is not Tensor and not is_wrapper(tensor):
            tensor = tensor.as_subclass(Tensor)  # our arithmetic is none of a subclass's business
        return tensor.ravel()


def work_device(device: torch.device, tensors: Iterable[Tensor]) -> torch.device:
    """Where the vectors for these tensors live: beside them only if that is possible and pays."""
    if device == CPU or sum(each.numel() for each in tensors) <= LARGEST_ON_THE_HOST:
        return CPU
    return device if _has_float64(device) else CPU


@cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass with no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def dense(tensor: Tensor) -> Tensor:
    """The values of a tensor in the strided layout, without its history."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_nested:
        return nested_values(tensor)
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def zeros_for(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(each, memory_format=torch.contiguous_format) for each in tensors]


def copy_of(tensor: Tensor) -> Tensor:
    """Its dense values, which nothing else can change."""
    return dense(tensor).clone(memory_format=torch.contiguous_format)


def nested_values(tensor: Tensor) -> Tensor:
    """The components of a nested tensor, joined along their ragged dimension."""
    return (tensor if tensor.layout == torch.jagged else tensor.contiguous()).values()


def unravel(offset: int, shape: Sequence[int]) -> tuple[int, ...]:
    index = []
    for length in reversed(shape):
        offset, position = divmod(offset, length)
        index.append(position)
    return tuple(reversed(index))


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def alike(first: Tensor, second: Tensor) -> Tensor:
    """Where two tensors are equal, or both NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def nonzeros(vector: Tensor) -> int:
    """Counting floats branches on each one, which takes fifteen times as long."""
    return int(vector.bool().count_nonzero())


def largest(vector: Tensor) -> float:
    """The greatest magnitude: NaN if there is one, and zero for no elements."""
    if vector.numel() < 2:
        return abs(float(vector)) if vector.numel() else 0.0
    low, high = torch.aminmax(vector)
    return max(-float(low), float(high))
