"""Whether a function's gradient has one limit at a point, from whichever side it is approached."""

import torch
from torch import Tensor

from gradconf.function.attempts import attempt
from gradconf.function.draws import Draws
from gradconf.function.repeats import finite_size
from gradconf.function.subject import Subject

_DIRECTIONS = 3  # a kink that depends on several signs may look smooth along one line
# Across a kink the gradient jumps by about its own size, however short the step. Where it is
# smooth, a step this many times shorter gives a jump that is smaller in proportion.
_SHORTER = 8


def is_smooth(subject: Subject) -> bool:
    """Finite differences move along lines, on each of which a cone or a ratio can look smooth."""
    draws = Draws(subject.inputs.device, stream=5)
    weights = draws.vector(subject.outputs.size)
    step = torch.finfo(subject.dtype).eps ** (1 / 3)  # well clear of the rounding of a gradient
    for _ in range(_DIRECTIONS):
        direction = draws.vector(subject.inputs.size) * step
        far, near = (_jump(subject, weights, direction / each) for each in (1, _SHORTER))
        if far is None or near is None or near > far / 2:
            return False
    return True


def _jump(subject: Subject, weights: Tensor, move: Tensor) -> float | None:
    """Between the gradients on two sides, beyond rounding. `None` at the edge of the domain."""
    ahead, behind = (attempt(_gradient, subject, weights, each) for each in (move, -move))
    if not isinstance(ahead, Tensor) or not isinstance(behind, Tensor):
        return None
    rounding = torch.finfo(subject.dtype).eps ** (1 / 2) * finite_size(ahead)
    return max(0, finite_size(ahead - behind) - rounding)


def _gradient(subject: Subject, weights: Tensor, move: Tensor) -> Tensor | None:
    binding = subject.binding
    pieces = zip(binding.variables, subject.inputs.split(subject.point + move), strict=True)
    leaves = {slot: each.clone().requires_grad_() for slot, each in pieces if slot in binding.kept}
    tensors = subject.with_leaves(leaves)
    results = subject.run(tensors)
    if not subject.outputs.flatten(results).isfinite().all():
        return None
    return subject.gradient_at(tensors, results, subject.outputs.split(weights.clone()))
