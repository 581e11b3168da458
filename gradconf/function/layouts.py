"""How tensors lie in memory."""

from math import nan

import torch
from torch import Tensor

from gradconf.function.space import is_float


def storage_of(tensor: Tensor) -> int:
    """Identifies a strided tensor's memory; zero if it has none of its own."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return 0  # a wrapper subclass
    return tensor.untyped_storage().data_ptr()


def address_range(tensor: Tensor) -> range:
    """From a strided tensor's first byte to past its last. Empty if it has no memory."""
    if not tensor.numel() or not storage_of(tensor):
        return range(0)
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


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Unlike `clone`, this keeps gaps, so that a function meets the layout that it was given."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or overlaps_itself(tensor):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class SparseForm:
    """Turns dense values into a leaf with the layout of a sparse or MKL-DNN input.

    Under `masked` only the stored elements count. Otherwise all do: autograd sees the input
    as it is, and finite differences see one that stores them all.
    """

    def __init__(self, tensor: Tensor, masked: bool) -> None:
        self.values = tensor.to_dense()
        self._pattern: Tensor | None = None
        if tensor.is_mkldnn:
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
        stored = values.to_mkldnn() if self._pattern is None else values.sparse_mask(self._pattern)
        return stored.requires_grad_()

    def counted(self, gradient: Tensor) -> Tensor:
        """A gradient without the elements that do not count."""
        return self.leaf(gradient.detach().to_dense()).detach().to_dense()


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
    low, high = tensor.min(), tensor.max()
    return torch.where(tensor == low, high, low)
