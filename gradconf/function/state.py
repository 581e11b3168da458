"""State outside the arguments that an evaluation may change: generators and module buffers."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Generator, Tensor, nn

from gradconf.function.space import alike


class AmbientState:
    """A snapshot, so that every evaluation starts alike and the check leaves no trace."""

    def __init__(
        self, devices: set[torch.device], generators: Iterable[Generator], module: nn.Module | None
    ) -> None:
        streams: list[tuple[Callable[[], Tensor], Callable[[Tensor], object]]] = [
            (each.get_state, each.set_state) for each in (torch.default_generator, *generators)
        ]
        for device in devices:
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                write = partial(backend.set_rng_state, device=device)
                streams.append((partial(backend.get_rng_state, device), write))
        self._states = {read: read() for read, _ in streams}
        self._resets: list[Callable[[], object]] = [
            partial(write, self._states[read]) for read, write in streams
        ]
        for owner in module.modules() if module is not None else ():
            for name, buffer in owner.named_buffers(recurse=False):
                if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                    saved = buffer.detach().clone()
                    self._resets.append(partial(_reset_buffer, owner, name, buffer, saved))

    def reset(self) -> None:
        for reset in self._resets:
            reset()

    def has_drawn(self) -> bool:
        """Whether a random number was drawn since the last reset."""
        return any(not torch.equal(read(), state) for read, state in self._states.items())


def _reset_buffer(owner: nn.Module, name: str, buffer: Tensor, saved: Tensor) -> None:
    if getattr(owner, name) is not buffer:
        setattr(owner, name, buffer)
    put_back(buffer, saved)


def put_back(tensor: Tensor, saved: Tensor) -> bool:
    """Undo any change to a tensor's values, unseen by autograd. Returns whether there was one."""
    if same_values(tensor, saved):
        return False
    memory = tensor.data
    if memory.shape != saved.shape:
        tensor.data = saved.clone()
        return True
    for dimension, stride in enumerate(memory.stride()):
        if stride == 0:  # torch refuses to write to an expanded dimension
            memory, saved = memory.narrow(dimension, 0, 1), saved.narrow(dimension, 0, 1)
    memory.copy_(saved)
    return True


def same_values(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or (
        first.shape == second.shape and bool(alike(first, second).all())
    )
