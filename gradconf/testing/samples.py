"""`check_samples`: sample inputs must be independent leaves."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.function.layouts import address_range
from gradconf.function.space import is_strided
from gradconf.function.tree import tensors_in


class _Call(NamedTuple):
    input: object
    args: object
    kwargs: object


class _Span(NamedTuple):
    device: str
    start: int
    sample: int
    stop: int
    path: str
    memory: Tensor


def check_samples(samples: Iterable[object]) -> None:
    """Raise `AssertionError` for a tensor that is no leaf, has `.grad`, or is in two samples."""
    __tracebackhide__ = True
    if isinstance(samples, Tensor | dict | str):
        raise TypeError(
            f"check_samples takes an iterable of samples, not one {type(samples).__name__}"
        )
    held = list(samples)  # alive together, or a freed sample's memory would be used again
    spans = []
    for number, sample in enumerate(held):
        for path, tensor in tensors_in(_contents(sample), f"samples[{number}]").items():
            if not tensor.is_leaf:
                raise AssertionError(f"{path} is not a leaf. Use .detach().requires_grad_()")
            if tensor.grad is not None:
                raise AssertionError(f"{path} already has .grad. Build the samples anew")
            memory = tensor if is_strided(tensor) else _values(tensor)
            if memory is not None and (addresses := address_range(memory)):
                where = (str(tensor.device), addresses.start, number, addresses.stop)
                spans.append(_Span(*where, path, memory))
    reaching: list[_Span] = []
    for span in sorted(spans, key=lambda span: span[:3]):
        reaching = [s for s in reaching if s.device == span.device and s.stop > span.start]
        for other in reaching:
            if other.sample != span.sample and _overlap(span.memory, other.memory):
                raise AssertionError(f"{span.path} shares memory with {other.path}. Clone one")
        reaching.append(span)


def _contents(sample: object) -> object:
    """Torch's `SampleInput` is no container, but has the shape of a call."""
    names = ("input", "args", "kwargs")
    if isinstance(sample, tuple) or not all(hasattr(sample, name) for name in names):
        return sample
    return _Call(*(getattr(sample, name) for name in names))


def _values(tensor: Tensor) -> Tensor | None:
    if tensor.is_mkldnn:
        return None
    if tensor.is_nested and tensor.layout == torch.strided:  # `values` would refuse a transpose
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(
            tensor.untyped_storage()
        )
    return tensor._values() if tensor.is_sparse else tensor.values()


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Columns of one matrix interleave without sharing an element."""
    if first.element_size() != second.element_size():
        return True
    return bool(torch.isin(_addresses(first), _addresses(second)).any())


def _addresses(tensor: Tensor) -> Tensor:
    span = address_range(tensor)
    every = torch.arange(span.start, span.stop, tensor.element_size(), device="cpu")
    return every.as_strided(tensor.shape, tensor.stride())
