"""Other inputs that a test which draws its own might have drawn."""

from collections.abc import Iterator, Mapping

import torch
from torch import Generator, Tensor

# Shares of the range that one draw covers. Elements that lie close together matter to sorting and
# to distances, and those near one end of the range to thresholds.
_WIDTHS = (1, 1, 1 / 4, 1 / 16)
# With 32 draws, a test that is vacuous on three draws in four is failed once in 10,000 runs.
_ROUNDS = 4


def redraws(given: Mapping[int, Tensor]) -> Iterator[dict[int, Tensor]]:
    """Values between each tensor's least and greatest: the same ones for the same tensors.

    The first half keep each element's sign and its zeros, which may be what a domain asks for.
    """
    generator = Generator().manual_seed(0)
    for keeps_signs in (True, False):
        for width in _WIDTHS * _ROUNDS:
            yield {n: _redrawn(each, width, keeps_signs, generator) for n, each in given.items()}


def _redrawn(values: Tensor, width: float, keeps_signs: bool, generator: Generator) -> Tensor:
    if values.is_complex():
        parts = (_redrawn(p, width, keeps_signs, generator) for p in (values.real, values.imag))
        return torch.complex(*parts)
    finite = values.isfinite()
    if not finite.any():
        return values
    low, high = torch.aminmax(values[finite])
    if keeps_signs:
        low, high = (
            low.where(values <= 0, low.clamp(min=0)),
            high.where(values >= 0, high.clamp(max=0)),
        )
    draws = torch.rand(values.numel() + 1, generator=generator, dtype=torch.float64, device="cpu")
    shares = (draws[0] * (1 - width) + draws[1:] * width).view(values.shape)
    drawn = torch.lerp(low, high, shares.to(values.dtype).to(values.device))
    return drawn.where(finite & (values != 0) if keeps_signs else finite, values)
