"""Random numbers from a private stream: the same call always gets the same verdict."""

from functools import cache

import torch
from torch import Generator, Tensor

from gradconf.function.space import CPU, Part, Space

GRAIN = 2.0**-16  # the chance of each value, and the spacing of those of at least a half
# The least magnitudes. From a half on, a lone wrong entry stands out of any noise. But the miss
# bound grows with the density of the values, which an eighth brings within 15% of the least.
CLEAR, SPREAD = 1 / 2, 1 / 8
_POOL = 2**18  # values that are drawn once: 2 MB, which serve every small check
_STREAMS = 8  # that start in the pool. Later ones, and what passes its end, are drawn when asked


def density(least: float) -> float:
    return 1 / (2 * (1 - least))


def _fresh(count: int, seed: int, least: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    # One 64-bit draw gives four 16-bit values; the generator is the slow part.
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device="cpu")
    with torch._C._DisableFuncTorch():  # a watcher may draw inside the function's own vmap
        words.random_(-(2**63), None, generator=Generator().manual_seed(seed))
    levels = words.view(torch.int16)[:count].to(device).float()  # a device gets the fewest bytes
    values = levels.new_full((), least).copysign(levels).add_(levels, alpha=GRAIN / density(least))
    return values.to(dtype)


@cache
def _pool(least: float) -> Tensor:
    return _fresh(_POOL, 0, least, torch.float64, CPU)


class Draws:
    """Values with random signs and magnitudes uniform from `least` to 1. Never write to them.

    Vectors that meet in one product come from two `stream`s, so that they are not the same.
    """

    def __init__(self, device: torch.device, stream: int = 0, least: float = CLEAR) -> None:
        self._device = device
        self._used = stream * (_POOL // _STREAMS + 1)
        self._least = least

    def vector(self, count: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Float32 holds the same values."""
        start, self._used = self._used, self._used + count
        if self._used > _POOL:
            return _fresh(count, self._used, self._least, dtype, self._device)
        values = _pool(self._least)[start : self._used]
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
