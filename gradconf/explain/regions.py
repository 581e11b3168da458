"""Where in a tensor the wrong elements lie, in words and as a picture."""

from math import sqrt

import torch
from torch import Tensor

_ROWS, _COLUMNS = 6, 48  # of a picture, which leaves a message under twenty lines
_CLEARLY = 4  # times what is allowed, no element is off by chance

Box = tuple[slice, ...]


def wrong_elements(excess: Tensor) -> Tensor:
    """Those that stand out, given each one's error in units of what it is allowed."""
    worst = float(excess.max())
    return excess >= min(_CLEARLY, sqrt(worst), worst / 2)


def box_of(wrong: Tensor, is_blank: Tensor) -> Box:
    """It takes in a whole dimension if all that it leaves out is blank, as ignored rows are."""
    found = [_along(wrong, [axis]).nonzero()[:, 0] for axis in range(wrong.dim())]
    box = [slice(int(each[0]), int(each[-1]) + 1) for each in found]
    for axis, (span, length) in enumerate(zip(box, wrong.shape, strict=True)):
        has_values = _along(~is_blank, [axis])
        is_most = 2 * (span.stop - span.start) > length
        if is_most and not (has_values[: span.start].any() or has_values[span.stop :].any()):
            box[axis] = slice(0, length)
    return tuple(box)


def named(path: str, box: Box, shape: torch.Size) -> str:
    """As the user would index it."""
    spans = [
        ":"
        if s.stop - s.start == n
        else str(s.start)
        if s.stop - s.start == 1
        else f"{s.start}:{s.stop}"
        for s, n in zip(box, shape, strict=True)
    ]
    return f"{path}[{', '.join(spans)}]" if set(spans) - {":"} else path


def in_words(box: Box, shape: torch.Size) -> str:
    """For a region that is the tail of one dimension, as a block that was left out is."""
    cut = [axis for axis, s in enumerate(box) if s.stop - s.start < shape[axis]]
    if len(cut) != 1 or box[cut[0]].stop < shape[cut[0]] or len(shape) < 2:
        return ""
    axis, start = cut[0], box[cut[0]].start
    noun = ("row", "column")[axis] if len(shape) == 2 else f"index of dimension {axis}"
    return f"the last {noun}" if start == shape[axis] - 1 else f"every {noun} from {start}"


def picture(wrong: Tensor, box: Box) -> list[str]:
    """The box along its two most telling dimensions, unless it is wrong all over."""
    inner = wrong[box]
    axes = [axis for axis, length in enumerate(inner.shape) if length > 1]
    # Dimensions along which some index is right come first, and then the last ones.
    axes = sorted(sorted(axes, key=lambda axis: (not _along(inner, [axis]).all(), axis))[-2:])
    if not axes:
        return []
    flat = _along(inner, axes).reshape(-1, inner.shape[axes[-1]])
    bands = flat.tensor_split(min(_ROWS, len(flat)))
    cells = [band.tensor_split(min(_COLUMNS, flat.shape[1]), 1) for band in bands]
    rows = ["".join("#" if cell.any() else "." for cell in row) for row in cells]
    drawn = "".join(rows)
    if drawn.count(".") * 8 < len(drawn):  # some elements of a wrong region are right by chance
        return []
    ways = [
        f"dimension {n} {way}"
        for n, way in zip(axes, ("down", "across")[-len(axes) :], strict=True)
    ]
    return [f"# marks wrong elements in that region, with {' and '.join(ways)}:", *rows]


def _along(wrong: Tensor, axes: list[int]) -> Tensor:
    others = [axis for axis in range(wrong.dim()) if axis not in axes]
    return wrong.any(others) if others else wrong
