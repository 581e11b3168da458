"""Errors of a rounding or two that a whole row shares, as a wrong sum over that row leaves.

A normalisation's backward adds a multiple of some tensor to each row: of ones, of the input or of
the output. Under a `grad_output` with random signs that term is small, so even a gross fault in
it drowns in the rounding of single elements. But rounding has no direction, and the fault has.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradconf.function.once import once

_CHANCE = 5  # deviations, which independent errors exceed once in a million rows
SHORTEST = _CHANCE**2  # the errors of a shorter row cannot add up to that many
# Of a row's rounding: one whole rounding at the default factor. A right kernel loses a term that is
# under half a step of the number that it is added to, and that is up to 0.72 roundings.
_LEAST = 1 / 3
_CALM = 2  # roundings: where more are measured, terms cancel, and their rounding has a direction
_SAMPLED = 2  # the largest of eight runs, times this and 3, is exceeded in 1 of 100,000 rows


class RowTerm(NamedTuple):
    along: str  # the path of the tensor that the error is a multiple of; empty for a constant
    rows: Tensor


class RowTerms:
    """`shapes` gives the tensors that a row's error may be a multiple of, by their paths."""

    def __init__(self, shapes: Callable[[], Mapping[str, Tensor]], factor: float) -> None:
        self._shapes, self._factor = shapes, factor
        self._noise: dict[str, Tensor] = {}

    def find(self, error: Tensor, own: Tensor, noise: Tensor | None) -> RowTerm | None:
        """`own` is the norm of each row's rounding, and `noise` each element's measured one."""
        least, found = _LEAST * own, []
        if noise is not None:
            least.masked_fill_(vector_norm(noise, dim=-1) > _CALM * own, torch.inf)
        for path, (shape, length) in self._directions.items():
            along = _dot(error, shape).abs_()
            allowed = (least * length).clamp_(min=self._noise.get(path, 0))
            rows = along > self._factor * allowed
            if rows.any():
                terms = error[rows] * shape.expand_as(error)[rows]
                rows[rows.clone()] = along[rows] > _CHANCE * vector_norm(terms, dim=-1)
                if rows.any():
                    found.append((float((along / length)[rows].sum()), RowTerm(path, rows)))
        return max(found, key=lambda each: each[0])[1] if found else None

    def allow_for(self, change: Tensor) -> None:
        """From how far another right result is from the truth."""
        for path, (shape, _) in self._directions.items():
            noise = _SAMPLED * _dot(change, shape).abs_()
            self._noise[path] = noise.clamp_(min=self._noise.get(path, 0))

    @once
    def _directions(self) -> dict[str, tuple[Tensor, Tensor]]:
        shapes = self._shapes()
        some = next(iter(shapes.values()))
        every = {"": some.new_ones(some.shape[-1]), **shapes}
        return {path: (each, vector_norm(each, dim=-1)) for path, each in every.items()}


def _dot(rows: Tensor, shape: Tensor) -> Tensor:
    return rows @ shape if shape.dim() == 1 else torch.einsum("...i,...i", rows, shape)
