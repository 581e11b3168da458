"""Plain patterns in a wrong gradient."""

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.space import Part
from gradconf.jacobian.modes import Jacobian

_NODES = (1, -1, 0.5, -0.5)
_SAMPLES = 3  # one fixes a factor, and two more rule out a chance fit
_FITS = 50  # times the aim of a difference: a pattern explains the gradient if it leaves less


def hint(jacobian: Jacobian, row: int, column: int, *, is_finite: bool) -> str:
    """Describe the whole block that holds a wrong entry, if one pattern fits it."""
    if not is_finite:
        return "Hint: a NaN or infinity often comes from the branch that a `where` does not take."
    differences, subject = jacobian.differences, jacobian.subject
    inputs, outputs = subject.inputs, subject.outputs
    source, target = inputs.parts[inputs.part_at(column)], outputs.parts[outputs.part_at(row)]
    draws, reach = Draws(inputs.device), differences.first_reach
    nodes = _NODES[: 2 if differences.precision.is_double else None]
    samples = []
    for _ in range(_SAMPLES):
        u = draws.direction(inputs, range(source.start, source.stop))
        u = differences.room.fitted(u, reach, both_ways=True)
        v = draws.direction(outputs, range(target.start, target.stop))
        directions = (u, _conjugate(u, source)) if source.dtype.is_complex else (u,)
        slopes = [outputs.of(target, differences.slope(each, nodes, reach)) for each in directions]
        weights = [outputs.of(target, each) for each in (v, _conjugate(v, target))]
        true = [each.dot(slope) for slope in slopes for each in weights]
        samples.append(torch.stack([jacobian.between(v, u), *true]))
    given, plain, *conjugates = torch.stack(samples).T

    def fits(model: Tensor) -> bool:
        return bool((given - model).norm() <= _FITS * differences.precision.aim * given.norm())

    factor = float(given.dot(plain) / plain.dot(plain))
    if not given.any():
        return f"Hint: the gradient of {source.path} is zero everywhere. Is it detached or None?"
    if fits(-plain):
        return "Hint: the whole gradient has the wrong sign."
    if fits(plain):  # the fault is too small to show in the block
        return ""
    if fits(factor * plain):
        return f"Hint: the whole gradient is off by a constant factor of {factor:.4g}."
    if any(map(fits, conjugates)):
        return "Hint: a conjugate is missing, or there is one too many."
    return ""


def _conjugate(vector: Tensor, part: Part) -> Tensor:
    if not part.dtype.is_complex:
        return vector
    conjugate = vector.clone()
    conjugate[part.start + 1 : part.stop : 2] *= -1
    return conjugate
