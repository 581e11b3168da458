"""Whether a function and its gradient each have one limit at a point, from every side."""

from math import sqrt

import torch
from torch import Tensor

from gradconf.function.attempts import attempt
from gradconf.function.draws import Draws
from gradconf.function.repeats import finite_size
from gradconf.function.subject import Subject

_DIRECTIONS = 4  # each taken both ways; a tie of several elements may look smooth along a few
# Across a kink the gradient jumps by about its own size, however short the step. Where it is
# smooth, a step this many times shorter gives a jump that is smaller in proportion.
_SHORTER = 8


def is_smooth(subject: Subject) -> bool:
    """Finite differences move along lines, on each of which a cone or a ratio can look smooth."""
    far, near = _jumps(subject, 1), _jumps(subject, 1 / _SHORTER)
    return bool(far and near and all(n <= f / 2 for n, f in zip(near, far, strict=True)))


def _jumps(subject: Subject, share: float) -> list[float] | None:
    """Of the outputs and of the gradient all around, beyond rounding. `None` at a domain's edge."""
    draws, eps = Draws(subject.inputs.device, stream=5), torch.finfo(subject.dtype).eps
    weights, jumps, usual = draws.vector(subject.outputs.size), [0.0, 0.0], None
    for _ in range(_DIRECTIONS):
        # The cube root is the usual step of a difference, well clear of rounding.
        move = draws.vector(subject.inputs.size) * (share * eps ** (1 / 3))
        for run in (attempt(_run, subject, weights, each) for each in (move, -move)):
            if isinstance(run, Exception) or not run[0].isfinite().all():
                return None
            usual = usual or (subject.value, run[1])
            for side, (here, there) in enumerate(zip(usual, run, strict=True)):
                jump = finite_size(there - here) - sqrt(eps) * finite_size(here)
                jumps[side] = max(jumps[side], jump)
    return jumps


def _run(subject: Subject, weights: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
    binding = subject.binding
    pieces = zip(binding.variables, subject.inputs.split(subject.point + move), strict=True)
    leaves = {slot: each.clone().requires_grad_() for slot, each in pieces if slot in binding.kept}
    tensors = subject.with_leaves(leaves)
    results = subject.run(tensors)
    value = subject.outputs.flatten(results)
    return value, subject.gradient_at(tensors, results, subject.outputs.split(weights.clone()))
