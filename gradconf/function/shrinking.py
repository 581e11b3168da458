"""Smaller arguments, derived from the user's, in which every index is still in range."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradconf.function.space import is_float, is_strided


class Cut(NamedTuple):
    """Every dimension of length `old` gets the length `new`. Only a first one becomes empty."""

    old: int
    new: int

    def shape(self, tensor: Tensor) -> list[int]:
        return [
            self.new if length == self.old and (self.new or not dimension) else length
            for dimension, length in enumerate(tensor.shape)
        ]


def cuts(tensors: Sequence[Tensor]) -> list[Cut]:
    """Each length one less, and one, with the fewest elements first. Then a batch of none."""
    tensors = [each for each in tensors if is_strided(each) and each.dim()]
    lengths = {length for each in tensors for length in each.shape if length > 1}
    found = {Cut(length, new) for length in lengths for new in (1, length - 1)}
    ordered = sorted(found, key=lambda cut: (sum(prod(cut.shape(t)) for t in tensors), cut))
    return ordered + [Cut(len(first), 0) for first in tensors[:1] if len(first)]


def shrunk(tensors: Sequence[Tensor], cut: Cut, held: Sequence[Tensor] = ()) -> list[Tensor] | None:
    """New tensors after a cut, or `None` if some indices cannot be kept valid.

    The function holds the `held` tensors itself, so they must be valid as they are.
    """
    strided = [each for each in tensors if is_strided(each)]
    spans = [*_spans(strided, cut)]
    lengths = {Cut(*pair) for t in strided for pair in zip(t.shape, cut.shape(t), strict=True)}

    def fitted(values: Tensor, whole: Tensor) -> Tensor | None:
        if not _may_index(whole):
            return values
        found: Tensor | None = values.long()  # the wide unsigned types lack most operators
        if values.numel():
            found = _in_range(values.long(), whole.long(), spans)
        found = None if found is None else _still_covering(found, whole.long(), lengths)
        return None if found is None else found.to(whole.dtype)

    for each in filter(_may_index, held):
        if (needed := fitted(each, each)) is None or not torch.equal(needed, each):
            return None
    smaller = []
    for tensor in tensors:
        if not is_strided(tensor):
            smaller.append(tensor)
            continue
        values = fitted(tensor.detach()[tuple(map(slice, cut.shape(tensor)))].clone(), tensor)
        if values is None:
            return None
        smaller.append(values.requires_grad_(tensor.requires_grad))
    return smaller


def with_lengths(arguments: Any, cut: Cut) -> Any:
    """Integers that repeat a length, as in `normalized_shape=(64,)`, follow it."""
    if type(arguments) is int:
        return cut.new if arguments == cut.old else arguments
    if type(arguments) in (tuple, list, torch.Size):
        return type(arguments)([with_lengths(each, cut) for each in arguments])
    if type(arguments) is dict:
        return {key: with_lengths(each, cut) for key, each in arguments.items()}
    return arguments


def _may_index(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or not is_strided(tensor) or tensor.is_meta:
        return False
    is_integer = not (is_float(tensor) or tensor.is_quantized or tensor.dtype is torch.bool)
    return is_integer and tensor.numel() > 0


def _spans(tensors: Sequence[Tensor], cut: Cut) -> Iterator[Cut]:
    """What an index may count, before and after the cut: a dimension, or adjacent ones as one."""
    for tensor in tensors:
        shape = cut.shape(tensor)
        for start, stop in combinations(range(tensor.dim() + 1), 2):
            old, new = prod(tensor.shape[start:stop]), prod(shape[start:stop])
            if new < old:
                yield Cut(old, new)


def _in_range(values: Tensor, whole: Tensor, spans: list[Cut]) -> Tensor | None:
    """Nothing says what an integer counts, so it must fit everything that it fitted before."""
    low, high = int(whole.min()), int(whole.max())
    # One that reaches a span's very end is a length or an offset, and may do so again.
    limits = [new - (high < old) for old, new in spans if high <= old]
    # One beyond all spans may count something that grows with them, such as an upsampled image.
    limits = limits or [(high + 1) * new // old - 1 for old, new in spans]
    most = min([high, *limits])
    if most < min(max(low, 0), 1) <= high:  # they may count from one, as pivots and lengths do
        return None
    # A negative index counts from the end. One beyond all spans is a mark, such as -100.
    least = max([low, *(-new for old, new in spans if -low <= old)])
    if least > most:
        return None
    fitted = values.clamp(least, most)
    for dimension in range(values.dim()):  # a scatter or a permutation needs distinct indices
        if _are_distinct(values, dimension) and not _are_distinct(fitted, dimension):
            ranks = values.argsort(dimension).argsort(dimension)
            return ranks if low == 0 and values.shape[dimension] - 1 <= most else None
    return fitted


def _still_covering(values: Tensor, whole: Tensor, lengths: set[Cut]) -> Tensor | None:
    """Sizes or offsets that split a whole dimension into segments must go on doing so."""
    are_sizes = whole.dim() > 0 and bool((whole >= 0).all())
    are_offsets = are_sizes and bool((whole.diff() >= 0).all())
    for old, new in sorted(lengths):
        if are_offsets and (whole[..., -1] == old).all():
            if not (values.shape[-1] >= min(2, whole.shape[-1]) and (values[..., -1] == new).all()):
                return None
        elif are_sizes and (whole.sum(-1) == old).all():
            ends = values.cumsum(-1).clamp(max=new)
            values = ends.diff(prepend=torch.zeros_like(ends[..., :1]))
            if not (values.sum(-1) == new).all():
                return None
    return values


def _are_distinct(values: Tensor, dimension: int) -> bool:
    return bool(values.sort(dimension).values.diff(dim=dimension).all())
