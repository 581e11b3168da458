"""What an evaluation may change besides its outputs: tensors, `.grad` and random generators."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from gradconf.function.layouts import storage_of
from gradconf.function.space import alike, is_strided

_BACKENDS = ("cuda", "xpu", "mtia")  # each says whether it has been started
_PACKED = getattr(torch, "float4_e2m1fn_x2", None)  # of quantised weights, in newer versions


class RandomState:
    """A snapshot, so that every evaluation sees the same draws and the check uses none up."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[Generator]) -> None:
        self._streams: dict[object, tuple[Callable[[], Tensor], Callable[[Tensor], Any], Tensor]]
        self._streams = {
            id(each): (each.get_state, each.set_state, each.get_state())
            for each in (torch.default_generator, *generators)
        }
        self.add_devices(devices)

    def add_devices(self, devices: Iterable[torch.device] = ()) -> bool:
        """Cover these devices and every one that has been started. Returns whether any is new."""
        count = len(self._streams)
        for device in (*devices, *_started_devices()):
            backend = vars(torch).get(device.type)
            if device not in self._streams and backend and hasattr(backend, "get_rng_state"):
                read = partial(backend.get_rng_state, device)
                write = partial(backend.set_rng_state, device=device)
                self._streams[device] = read, write, read()
        return len(self._streams) > count

    def reset(self) -> None:
        for _, write, state in self._streams.values():
            write(state)

    def position(self) -> list[list[int]]:
        """A value that changes with every draw."""
        return [read().tolist() for read, _, _ in self._streams.values()]

    def has_drawn(self) -> bool:
        """Whether a random number was drawn since the last reset."""
        return any(not torch.equal(read(), state) for read, _, state in self._streams.values())


def _started_devices() -> Iterable[torch.device]:
    for name in (*_BACKENDS, torch._C._get_privateuse1_backend_name()):
        backend = vars(torch).get(name)
        if backend is not None and getattr(backend, "is_initialized", bool)():
            yield from (torch.device(name, index) for index in range(backend.device_count()))
    if _HAS_MPS:
        yield torch.device("mps", 0)


_HAS_MPS = torch.backends.mps.is_available()


def can_be_kept(tensor: Tensor) -> bool:
    """Whether it is strided, and has values that torch can compare."""
    return is_strided(tensor) and not tensor.is_meta and tensor.dtype is not _PACKED


class Kept:
    """A strided tensor with its memory and its values as they are now."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.memory = tensor.data  # writing here is unseen by autograd
        self.values = self.memory.clone()
        self.storage = storage_of(tensor)

    def has_changed(self) -> bool:
        now, values = self.tensor.data, self.values
        return (now.dtype, now.device) != (values.dtype, values.device) or not same_values(
            now, values
        )

    def is_displaced(self) -> bool:
        """Whether `.data` was assigned, or the shape changed in place."""
        return self.tensor.shape != self.memory.shape or storage_of(self.tensor) != self.storage

    def reattach(self) -> None:
        if self.is_displaced():
            self.tensor.data = self.memory
            self.storage = storage_of(self.tensor)

    def put_back(self) -> bool:
        """Undo any change, and return whether the values had changed."""
        changed = self.has_changed()
        self.reattach()
        if changed:
            memory, values = self.memory, self.values
            for dimension, stride in enumerate(memory.stride()):
                if stride == 0:  # torch refuses to write to an expanded dimension
                    memory, values = memory.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
            memory.copy_(values)
        return changed


class GradFields:
    """Keeps `.grad` and `requires_grad` of tensors. Until `restore`, each `.grad` is a copy."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, bool, Tensor | None]] = {}

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._kept and (tensor.is_leaf or tensor.retains_grad):
                grad = tensor.grad
                self._kept[id(tensor)] = tensor, tensor.requires_grad, grad
                if grad is not None:
                    tensor.grad = grad.detach().clone()

    def restore(self) -> None:
        for tensor, requires_grad, grad in self._kept.values():
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad = requires_grad
            if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not grad:
                tensor.grad = grad


def same_values(first: Tensor, second: Tensor) -> bool:
    if first.dtype is torch.complex32:  # which torch cannot compare
        first, second = first.to(torch.complex64), second.to(torch.complex64)
    return torch.equal(first, second) or (
        first.shape == second.shape and bool(alike(first, second).all())
    )
