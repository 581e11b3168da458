"""Plain patterns in a wrong gradient."""

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.modes import Mode, Reverse
from gradconf.function.space import Part
from gradconf.numerics.differences import Stencil
from gradconf.numerics.tolerance import Tolerance


def hint(mode: Mode, tolerance: Tolerance, row: int, column: int, analytical: Tensor) -> str:
    """Describe the whole block that holds a wrong entry, if one pattern fits it."""
    if not analytical.isfinite().all():
        return "Hint: a NaN or infinity often comes from the branch that a `where` does not take."
    subject = mode.subject
    output = subject.outputs.part_at(row)
    source, target = (
        subject.inputs.parts[subject.inputs.part_at(column)],
        subject.outputs.parts[output],
    )
    stencil = Stencil(2**-17) if tolerance.is_double else Stencil(2**-8, points=4)
    draws = Draws(subject.inputs.device)
    samples = []
    for _ in range(3):
        u = draws.direction(subject.inputs, range(source.start, source.stop))
        v = draws.vector(target.size)
        if isinstance(mode, Reverse):
            given = mode.product(output, v).dot(u)
        else:
            given = v.dot(subject.outputs.of(target, mode.product(u)))
        directions = (u, _conjugate(u, source, source.start)) if source.dtype.is_complex else (u,)
        slopes = [subject.outputs.of(target, stencil.slope(subject, d)[0]) for d in directions]
        true = [w.dot(slope) for slope in slopes for w in (v, _conjugate(v, target, 0))]
        samples.append(torch.stack([given, *true]))
    given, plain, *conjugates = torch.stack(samples).T

    def fits(model: Tensor) -> bool:
        return bool(
            (given - model).norm() <= (1e-6 if tolerance.is_double else 1e-3) * given.norm()
        )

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


def _conjugate(vector: Tensor, part: Part, start: int) -> Tensor:
    conjugate = vector.clone()
    if part.dtype.is_complex:
        conjugate[start + 1 : start + part.size : 2] *= -1
    return conjugate
