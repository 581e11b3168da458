"""How far rounding moves a function's outputs and gradients, measured by running it again.

Each run scales the inputs by a few units in the last place, which deals out the rounding errors
anew. One factor for all elements keeps zeros, signs and ties as they are.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gradconf.function.interruptions import is_interruption
from gradconf.function.layouts import copy_with_strides
from gradconf.function.repeats import distances
from gradconf.function.subject import Subject

_RUNS = 8
_FARTHEST = 2**-5  # relative; it leaves bfloat16 four runs, and the inputs recognisable
_DEGREE = 3  # a product of this many scaled factors moves by as many units, and that is no noise
# Of Gaussian errors, a further one exceeds this multiple of the largest in eight with a chance of
# a few in a million.
_MARGIN = 6


def value_noise(subject: Subject, dtype: torch.dtype) -> Tensor:
    """`dtype` is the coarsest that the function computes in."""

    def value(tensors: list[Tensor], units: int) -> Tensor:
        return subject.outputs.flatten(subject.run(tensors))

    return _noise(subject, subject.value, value, dtype)


def gradient_noise(
    subject: Subject, cotangents: Mapping[int, Tensor], gradient: Tensor, dtype: torch.dtype
) -> Tensor:
    """`gradient` is what the `cotangents` of the outputs with these numbers gave."""

    def nudged_gradient(tensors: list[Tensor], units: int) -> Tensor:
        results = subject.run(tensors)
        nudged = [_nudged(each, units, dtype) for each in cotangents.values()]
        return subject.gradient_at(tensors, [results[n] for n in cotangents], nudged)

    return _noise(subject, gradient, nudged_gradient, dtype)


def _noise(
    subject: Subject, usual: Tensor, run: Callable[[list[Tensor], int], Tensor], dtype: torch.dtype
) -> Tensor:
    binding, eps = subject.binding, torch.finfo(dtype).eps
    smooth = _DEGREE * eps * usual.abs().nan_to_num_(0, 0, 0)
    slots = [slot for slot in binding.variables if slot in binding.kept]
    noise = torch.zeros_like(usual)
    for units in range(1, min(_RUNS, int(_FARTHEST / eps)) + 1):
        leaves = {
            slot: _nudged(binding.tensors[slot], units, dtype).requires_grad_() for slot in slots
        }
        try:
            change = distances(run(subject.with_leaves(leaves), units), usual)
        except Exception as error:  # the edge of the domain
            if is_interruption(error):
                raise
        else:
            noise = torch.maximum(noise, change - units * smooth)
    return _MARGIN * noise


def _nudged(tensor: Tensor, units: int, dtype: torch.dtype) -> Tensor:
    return copy_with_strides(tensor.detach()).mul_(1 - units * torch.finfo(dtype).eps)
