"""How tensors lie in memory."""

from collections.abc import Iterator, Sequence
from math import gcd, nan

import torch
from torch import Tensor

from gradconf.function.space import dense, is_float, is_strided, is_wrapper


def storage_of(tensor: Tensor) -> int:
    """Identifies a strided tensor's memory; zero if it has none of its own."""
    return 0 if is_wrapper(tensor) else tensor.untyped_storage().data_ptr()


def address_range(tensor: Tensor) -> range:
    """From a strided tensor's first byte to past its last. Empty if it has no memory."""
    if not tensor.numel() or not storage_of(tensor):
        return range(0)
    if tensor.is_contiguous():
        return range(start := tensor.data_ptr(), start + tensor.nbytes)
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    extent = 1 + sum(stride * (length - 1) for stride, length in steps)
    return range(tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size())


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may have one address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    extent = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def overlapping(tensors: Sequence[Tensor]) -> Iterator[int]:
    """The positions of strided tensors that share an element with an earlier one."""
    spans = [address_range(each) for each in tensors]
    clusters: list[list[int]] = []
    end = 0
    for position in sorted(range(len(spans)), key=lambda position: spans[position].start):
        if spans[position].start >= end:
            clusters.append([])
        clusters[-1].append(position)
        end = max(end, spans[position].stop)
    # Within a cluster, views may still interleave as columns do, so each marks what it covers.
    for cluster in (each for each in clusters if len(each) > 1):
        start, stop = spans[cluster[0]].start, max(spans[each].stop for each in cluster)
        unit = gcd(*(gcd(tensors[n].element_size(), spans[n].start - start) for n in cluster))
        marks = torch.zeros((stop - start) // unit, dtype=torch.bool, device="cpu")
        for position in sorted(cluster):
            tensor, offset = tensors[position], (spans[position].start - start) // unit
            width = tensor.element_size() // unit
            strides = [stride * width for stride in tensor.stride()]
            covered = marks.as_strided((*tensor.shape, width), (*strides, 1), offset)
            if covered.any():
                yield position
            covered.fill_(True)


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Unlike `clone`, this keeps gaps, so that a function meets the layout that it was given."""
    if not is_strided(tensor) or tensor.is_contiguous() or overlaps_itself(tensor):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Form:
    """Turns dense values into a leaf with the layout of a sparse, nested or MKL-DNN input.

    Under `masked` only the stored elements count. Otherwise all do: autograd sees the input
    as it is, and finite differences see one that stores them all.
    """

    def __init__(self, tensor: Tensor, masked: bool) -> None:
        self.values = dense(tensor).clone()
        self._pattern: Tensor | None = None
        if tensor.is_mkldnn:
            return
        if tensor.is_nested:
            self._pattern = tensor if tensor.layout == torch.jagged else tensor.contiguous()
            return
        if masked:
            self._pattern = tensor.coalesce() if tensor.is_sparse else tensor
            return
        blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        first = tensor.dim() - tensor.dense_dim() - 1  # of a block's dimensions in the values
        self._pattern = torch.ones_like(self.values).to_sparse(
            layout=tensor.layout,
            blocksize=tensor.values().shape[first : first + 2] if blocked else None,
            dense_dim=tensor.dense_dim(),
        )

    def leaf(self, values: Tensor) -> Tensor:
        if self._pattern is None:
            stored = values.to_mkldnn()
        elif self._pattern.is_nested:
            stored = self._pattern.clone()
            stored.values().copy_(values)
        else:
            stored = values.sparse_mask(self._pattern)
        return stored.requires_grad_()

    def counted(self, gradient: Tensor) -> Tensor:
        """A gradient without the elements that do not count."""
        return dense(self.leaf(dense(gradient)))


def strided_with_gaps(tensor: Tensor) -> Tensor:
    spread = torch.stack([tensor, _poison(tensor)], dim=-1)
    return spread[..., 0]


def transposed(tensor: Tensor) -> Tensor:
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def with_offset(tensor: Tensor) -> Tensor:
    return torch.stack([_poison(tensor), tensor]).contiguous()[1]


def channels_last(tensor: Tensor) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))


def first_expanded(tensor: Tensor) -> Tensor:
    """The first element everywhere, with stride 0, in memory that a careless kernel may overrun."""
    memory = _poison(tensor).reshape(-1).clone()
    memory[:1] = tensor.reshape(-1)[:1]
    return memory.as_strided(tensor.shape, [0] * tensor.dim())


def _poison(tensor: Tensor) -> Tensor:
    """Values that show when they are read. Integers stay in range, since they may be indices."""
    if is_float(tensor):
        return torch.full_like(tensor, nan)
    if tensor.dtype == torch.bool:
        return ~tensor
    values = tensor.long()  # the wide unsigned types lack most operators
    low, high = values.min(), values.max()
    return torch.where(values == low, high, low).to(tensor.dtype)
