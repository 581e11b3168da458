"""Comparing two runs of one function that should give the same numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import Settings
from gradconf.failure import element, failure
from gradconf.function.modes import require_repeatable_values
from gradconf.function.repeats import distances, finite_size, rounding_share
from gradconf.function.space import Space, largest
from gradconf.function.subject import Subject

# The defaults of `torch.allclose`, with which torch compares batched and undefined gradients.
_TIGHT_ATOL, _TIGHT_RTOL = 1e-8, 1e-5
_NOISE_MARGIN = 4  # a few runs show less than the whole range of the rounding


class Run(NamedTuple):
    """One forward and one backward pass."""

    value: Tensor
    gradient: Tensor
    is_random: bool = False


class Comparer:
    """`noise` measures how far rounding moves each element of a vector in the plain run."""

    def __init__(
        self, subject: Subject, settings: Settings, noise: Callable[[Space], Tensor]
    ) -> None:
        self._subject = subject
        self._settings = settings
        self._noise = noise

    def require_same(
        self,
        actual: Tensor,
        expected: Tensor,
        space: Space,
        what: str,
        when: str,
        *,
        tight: bool = False,
    ) -> None:
        """Fail if `what`, a template for an element of `space`, changes `when` something is so."""
        __tracebackhide__ = True
        if torch.equal(actual, expected):
            return
        subject, settings = self._subject, self._settings
        tight = tight and subject.dtype in (torch.float64, torch.complex128)
        rtol = min(settings.rtol, _TIGHT_RTOL) if tight else settings.rtol
        apart = distances(actual, expected)
        relative = rtol * expected.abs().nan_to_num_(0, 0, 0) + settings.nondet_tol
        rounding = _by_tensor(space, expected, lambda dtype: _share(dtype, tight))
        has_atol = "atol" in settings.changes()

        def allowance() -> Tensor:
            if not has_atol:
                return relative + rounding
            return relative + (rounding.clamp(max=settings.atol) if tight else settings.atol)

        if (apart <= allowance()).all():
            return
        # A tensor that cancels to zero, or is badly conditioned, has more rounding than size.
        rounding += _by_tensor(space, self._noise(space), lambda _: _NOISE_MARGIN)
        allowed = allowance()
        if (apart <= allowed).all():
            return
        beyond_rounding = apart - torch.maximum(allowed, relative + rounding)
        is_rounding = largest(beyond_rounding.clamp(min=0)) == 0
        worst = int((apart - allowed if is_rounding else beyond_rounding).argmax())
        # A difference means nothing if the plain run differs as much from itself.
        require_repeatable_values(subject, settings.nondet_tol, beyond_rounding=True)
        place = space.place(worst)
        side = "input" if space is subject.inputs else "output"
        raise failure(
            "precision" if is_rounding else "wrong_gradient",
            f"{what.format(element(place.path, place.element))} changes {when}",
            f"then       {float(actual[worst]):.6g}",
            f"otherwise  {float(expected[worst]):.6g}",
            f"allowed difference {float(allowed[worst]):.1e}",
            f"Rounding explains that, but atol={settings.atol:g} was set." if is_rounding else "",
            **{side: place.path, f"{side}_index": place.element},
        )


def _share(dtype: torch.dtype, tight: bool) -> float:
    return _TIGHT_ATOL if tight else rounding_share(dtype)


def _by_tensor(space: Space, vector: Tensor, factor: Callable[[torch.dtype], float]) -> Tensor:
    """For each element, a multiple of the largest one in its own tensor."""
    result = torch.empty_like(vector)
    for part in space.parts:
        space.of(part, result).fill_(factor(part.dtype) * finite_size(space.of(part, vector)))
    return result
