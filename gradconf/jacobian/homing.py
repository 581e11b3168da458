"""Guessing where a residual comes from in a few passes, where halving would take dozens."""

from collections.abc import Callable
from math import isfinite, sqrt

import torch
from torch import Tensor

# By which each guess narrows the positions. A residual that starts a search is seldom known to
# more than three digits.
ZOOM = 1024

# From a stretch of the positions and a factor for each, or none: their share of the residual.
Share = Callable[[slice, Tensor | None], float]


def home_in(count: int, total: float, share_of: Share, device: torch.device) -> int | None:
    """A position that holds its part of the `total`, or more. `None` if a guess goes astray.

    Under a ramp of factors, a lone fault's share tells its position. Many faults give a position
    at random, which serves as well if they are everywhere.
    """
    __tracebackhide__ = True
    span = range(count)
    while len(span) > 1:
        ramp = torch.linspace(0, 1, len(span), dtype=torch.float64, device=device)
        if not total or not isfinite(place := share_of(_stretch(span), ramp) / total):
            return None
        width = -(-len(span) // ZOOM)
        start = min(max(0, round(place * (len(span) - 1)) - width // 2), len(span) - width)
        found = share_of(_stretch(inner := span[start : start + width]), None)
        # Shares of random signs add up as the root of their number.
        if not abs(found) * ZOOM ** (1 / 4) >= abs(total) * sqrt(width / len(span)):
            return None
        span, total = inner, found
    return span.start


def _stretch(span: range) -> slice:
    return slice(span.start, span.stop)
