"""Comparing two runs of one function that should give the same numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import Settings
from gradconf.failure import Cause, element, failure
from gradconf.function.arithmetic import DOUBLES
from gradconf.function.modes import require_repeatable_values
from gradconf.function.repeats import distances, finite_size, rounding_share
from gradconf.function.space import Space
from gradconf.function.subject import Subject

# The defaults of `torch.allclose`, with which torch compares batched and undefined gradients.
_TIGHT_ATOL, _TIGHT_RTOL = 1e-8, 1e-5


class Pair(NamedTuple):
    """Two vectors in one space, and how to say that they differ."""

    space: Space
    actual: Tensor
    expected: Tensor
    what: str  # a template for the name of an element, such as "the gradient of {}"
    when: str
    tight: bool = False  # in double precision, allow no more than `torch.allclose` does
    cause: Cause = "wrong_gradient"


def require_same(
    pair: Pair, subject: Subject, settings: Settings, noise: Callable[[], Tensor]
) -> None:
    """`noise` measures the rounding of each element. It is asked only on the way to a failure."""
    __tracebackhide__ = True
    space, actual, expected, what, when, tight, cause = pair
    if torch.equal(actual, expected):
        return
    tight = tight and subject.dtype in DOUBLES
    rtol = min(settings.rtol, _TIGHT_RTOL) if tight else settings.rtol
    apart = distances(actual, expected)
    relative = rtol * expected.abs().nan_to_num_(0, 0, 0) + settings.nondet_tol
    # A tensor that has cancelled to zero keeps the rounding of terms as large as the others.
    size = finite_size(expected)
    rounding = _by_tensor(
        space,
        expected,
        lambda dtype, own: (_TIGHT_ATOL if tight else rounding_share(dtype)) * (own or size),
    )

    def allowance() -> Tensor:
        if "atol" not in settings.changes():
            return relative + rounding
        return relative + (rounding.clamp(max=settings.atol) if tight else settings.atol)

    if (apart <= allowance()).all():
        return
    # A tensor that nearly cancels, or is badly conditioned, has more rounding than its size says.
    rounding += _by_tensor(space, noise(), lambda _, own: own)
    allowed = allowance()
    if (apart <= allowed).all():
        return
    # A difference means nothing if the plain run differs as much from itself.
    require_repeatable_values(subject, settings.nondet_tol, beyond_rounding=True)
    unexplained = apart - torch.maximum(allowed, relative + rounding)
    is_rounding = bool((unexplained <= 0).all())
    worst = int((apart - allowed if is_rounding else unexplained).argmax())
    place, side = space.place(worst), "input" if space is subject.inputs else "output"
    raise failure(
        "precision" if is_rounding else cause,
        f"{what.format(element(place.path, place.element))} changes {when}",
        f"then       {float(actual[worst]):.6g}",
        f"otherwise  {float(expected[worst]):.6g}",
        f"allowed difference {float(allowed[worst]):.1e}",
        f"Rounding explains that, but atol={settings.atol:g} was set." if is_rounding else "",
        **{side: place.path, f"{side}_index": place.element},
    )


def _by_tensor(
    space: Space, vector: Tensor, amount: Callable[[torch.dtype, float], float]
) -> Tensor:
    """For each element, an `amount` that follows from the dtype and the size of its own tensor."""
    result = torch.empty_like(vector)
    for part in space.parts:
        space.of(part, result).fill_(amount(part.dtype, finite_size(space.of(part, vector))))
    return result
