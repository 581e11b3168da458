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
    emphasis = outputs.zeros()
    emphasis[target.start : target.stop] = 1
    samples = []
    for _ in range(_SAMPLES):
        u = draws.direction(inputs, range(source.start, source.stop))
        u = differences.room.fitted(u, reach, both_ways=True)
        v = draws.vector(outputs.size) * emphasis
        directions = (u, _conjugate(u, source)) if source.dtype.is_complex else (u,)
        slopes = [differences.slope(each, _NODES, reach) * emphasis for each in directions]
        true = [w.dot(slope) for slope in slopes for w in (v, _conjugate(v, target))]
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
    conjugate = vector.clone()
    if part.dtype.is_complex:
        conjugate[part.start + 1 : part.stop : 2] *= -1
    return conjugate
