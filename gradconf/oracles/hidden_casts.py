"""Compiled code may take float64 and yet compute in float32, where no cast can be seen."""

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.space import nonzeros
from gradconf.function.subject import Subject
from gradconf.oracles.casts import InnerRounding
from gradconf.oracles.precision import precision_of
from gradconf.oracles.room import Room

# Relative steps. A term in float32 stands still at the first and moves at the second, which is
# still too short for curvature to matter, and crosses few kinks.
_UNFELT, _FELT = 2**-34, 2**-17
_APART = 0.01  # of a slope
_ROUNDINGS = 64  # of a value, in each of its differences
_MANY = 0.1  # of an output's moving elements: more than crossed kinks account for
_LAST_BITS = 0xF  # of float32. A whole number or a quantised value leaves them empty.


def rounded_outputs(subject: Subject, room: Room) -> InnerRounding | None:
    """The rounding of float64 outputs that all hold float32 values, here and at another point."""
    __tracebackhide__ = True
    value, single = subject.value, precision_of(torch.float32)
    if not _is_single(value):
        return None
    draws = Draws(subject.inputs.device).vector(subject.inputs.size)

    def moved_by(steps: Tensor) -> Tensor:
        return subject.around(room.fitted(steps, 1, both_ways=False), (1,))[0]

    # A third has all the digits, which a function that only selects its inputs hands on.
    moved = moved_by(draws * room.scales * (single.first_reach / 3))
    # Most rounded values move with such a step. Those of a lookup table do not.
    if not _is_single(moved) or 2 * nonzeros(moved != value) <= nonzeros(value):
        return None
    shaken = moved_by(draws * subject.point.nan_to_num(0, 0, 0) * single.roundoff).sub_(value)
    noise = torch.maximum(value.abs().mul_(single.roundoff), shaken.abs_())
    return InnerRounding(torch.float32, noise.nan_to_num_(0, 0, 0))


def _is_single(values: Tensor) -> bool:
    narrow = values.float()
    return torch.equal(narrow.double(), values) and bool(
        (narrow.view(torch.int32) & _LAST_BITS).any()
    )


def rounds_unseen(subject: Subject) -> bool | None:
    """Whether a float64 function has other slopes at steps that float32 cannot take.

    `None` where the outputs are too large beside their slopes for that to show.
    """
    __tracebackhide__ = True
    direction = Draws(subject.inputs.device).vector(subject.inputs.size) * subject.point
    values = subject.around(direction.nan_to_num_(0, 0, 0), (_UNFELT, -_UNFELT, _FELT, -_FELT))
    near, far = (values[0] - values[1]) / (2 * _UNFELT), (values[2] - values[3]) / (2 * _FELT)
    noise = subject.value.abs() * (_ROUNDINGS * torch.finfo(torch.float64).eps / _UNFELT)
    moves, differs = far.abs() > noise, (near - far).abs() > _APART * far.abs() + noise
    outputs, changes = subject.outputs, far.abs() > 0
    counts = [
        [int(outputs.of(p, e).sum()) for e in (differs, moves, changes)] for p in outputs.parts
    ]
    if any(differing > _MANY * moving for differing, moving, _ in counts):
        return True
    return None if any(moving < _MANY * changing for _, moving, changing in counts) else False
