"""An undefined gradient or tangent is treated as zero."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import failure
from gradconf.function.space import dense
from gradconf.function.unsupported import UNDEFINED, asking_for
from gradconf.groups import groups, listed, narrowing


class _Undefined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


_undefine: Callable[[Tensor], Tensor] = _Undefined.apply


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    if "backward_ad" in call.usable and subject.differentiable:
        outputs = range(len(subject.outputs.parts))
        _backward(call, list(outputs))
        for group in groups(outputs) if len(outputs) > 1 else ():
            narrowing(partial(_backward, call), group)
    # With one input there is no other whose tangent could meet an undefined one.
    if "forward_ad" in call.usable and len(subject.leaves) > 1:
        for group in groups(range(len(subject.leaves))):
            narrowing(partial(_forward, call), group)


def _backward(call: Call, undefined: list[int]) -> None:
    __tracebackhide__ = True
    subject, results, chosen = call.subject, call.reverse.graph(), set(undefined)
    results = [_undefine(each) if n in chosen else each for n, each in enumerate(results)]
    zeros = [None if n in chosen else t.new_zeros(t.shape) for n, t in enumerate(results)]
    paths = listed([subject.outputs.parts[position].path for position in undefined])
    with asking_for(f"an undefined gradient for {paths}", UNDEFINED):
        gradients = subject.pull_back(results, zeros)
    for part, gradient in zip(subject.inputs.parts, gradients, strict=True):
        if gradient is not None and dense(gradient).any():
            raise failure(
                "wrong_gradient",
                f"the gradient of {part.path} is not zero when that of {paths} is undefined",
                input=part.path,
            )


def _forward(call: Call, undefined: list[int]) -> None:
    __tracebackhide__ = True
    subject, chosen = call.subject, set(undefined)
    tangents = call.draws.tensors(subject.inputs)
    zeros = [torch.zeros_like(t) if n in chosen else t.clone() for n, t in enumerate(tangents)]
    with asking_for("forward-mode AD with an undefined tangent", UNDEFINED):
        zero = call.forward.push(zeros)
        absent = call.forward.push([None if n in chosen else t for n, t in enumerate(tangents)])
    zero = [None if a is None else z for z, a in zip(zero, absent, strict=True)]
    actual, expected = subject.outputs.flatten(absent), subject.outputs.flatten(zero)
    paths = listed([subject.inputs.parts[position].path for position in undefined])
    when = f"when {paths} has no tangent instead of a zero one"
    call.require_same_tangent(actual, expected, when, tight=True)
