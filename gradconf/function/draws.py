"""Random numbers from a private stream: the same call always gets the same verdict."""

from functools import cache

import torch
from torch import Generator, Tensor

from gradconf.function.space import CPU, Part, Space

GRAIN = 2.0**-16  # the spacing of the values
_POOL = 2**18  # values that are drawn once: 2 MB, which serve every small check
_STREAMS = 8  # that start in the pool. Later ones, and what passes its end, are drawn when asked


def _fresh(count: int, generator: Generator, dtype: torch.dtype) -> Tensor:
    # One 64-bit draw gives four 16-bit values; the generator is the slow part.
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device="cpu")
    with torch._C._DisableFuncTorch():  # a watcher may draw inside the function's own vmap
        words.random_(-(2**63), None, generator=generator)
    values = words.view(torch.int16)[:count].to(dtype).mul_(GRAIN)  # uniform in [-0.5, 0.5)
    return values.add_(torch.copysign(values.new_tensor(0.5), values))


@cache
def _pool() -> Tensor:
    return _fresh(_POOL, Generator().manual_seed(0), torch.float64)


class Draws:
    """Values with random signs and magnitudes uniform in [0.5, 1]. Never write to them.

    Vectors that meet in one product come from two `stream`s, so that they are not the same.
    """

    def __init__(self, device: torch.device, stream: int = 0) -> None:
        self._device = device
        self._used = stream * (_POOL // _STREAMS + 1)

    def vector(self, count: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Float32 holds the same values."""
        start, self._used = self._used, self._used + count
        if self._used > _POOL:
            return _fresh(count, Generator().manual_seed(self._used), dtype).to(self._device)
        values = _pool()[start : self._used]
        is_ready = dtype is torch.float64 and self._device == CPU
        return values if is_ready else values.to(self._device, dtype)

    def tensors(self, space: Space) -> list[Tensor]:
        """One new tensor for each part of a space."""
        return space.split(self.vector(space.size).clone())

    def batch(self, part: Part) -> Tensor:
        """Two new tensors for one part, stacked."""
        return torch.stack([part.shaped(self.vector(part.size)) for _ in range(2)])

    def direction(self, space: Space, columns: range) -> Tensor:
        """A vector that is zero outside `columns`."""
        values = self.vector(len(columns))
        if len(columns) == space.size:
            return values
        return torch.nn.functional.pad(values, (columns.start, space.size - columns.stop))


def spot(positions: range) -> int:
    """The position of a one-hot vector: away from the ends, where special cases live."""
    return positions[len(positions) * 5 // 8]
