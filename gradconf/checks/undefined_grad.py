"""An undefined gradient or tangent is treated as zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import failure
from gradconf.function.space import dense
from gradconf.function.unsupported import is_refusal, unsupported


class _Undefined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


_undefine: Callable[[Tensor], Tensor] = _Undefined.apply


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" in call.usable and call.subject.differentiable:
        count = len(call.subject.results)
        _backward(call, range(count))
        for output in range(count) if count > 1 else ():
            _backward(call, range(output, output + 1))
    # With one input there is no other whose tangent could meet an undefined one.
    if "forward_ad" in call.usable and len(call.binding.variables) > 1:
        try:
            _forward(call)
        except RuntimeError as error:
            if is_refusal(error):
                raise unsupported("forward-mode AD with an undefined tangent", error) from error
            raise


def _backward(call: Call, undefined: range) -> None:
    __tracebackhide__ = True
    subject = call.subject
    results = [
        _undefine(each) if position in undefined else each
        for position, each in enumerate(subject.results)
    ]
    zeros = [None if n in undefined else t.new_zeros(t.shape) for n, t in enumerate(results)]
    paths = ", ".join(subject.outputs.parts[position].path for position in undefined[:4])
    try:
        gradients = subject.pull_back(results, zeros)
    except Exception as error:
        raise unsupported(f"an undefined gradient for {paths}", error) from error
    for part, gradient in zip(subject.inputs.parts, gradients, strict=True):
        if gradient is not None and dense(gradient).any():
            raise failure(
                "wrong_gradient",
                f"the gradient of {part.path} is not zero when that of {paths} is undefined",
                input=part.path,
            )


def _forward(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    tangents = call.draws.tensors(subject.inputs)

    def push(position: int, tangent: Tensor | None) -> list[Tensor | None]:
        given = [tangent if n == position else each.clone() for n, each in enumerate(tangents)]
        return call.forward.push(given)

    for position, part in enumerate(subject.inputs.parts):
        zero = push(position, torch.zeros_like(tangents[position]))
        absent = push(position, None)
        zero = [None if a is None else z for z, a in zip(zero, absent, strict=True)]
        actual, expected = subject.outputs.flatten(absent), subject.outputs.flatten(zero)
        when = f"when {part.path} has no tangent instead of a zero one"
        call.require_same(actual, expected, subject.outputs, "the tangent of {}", when, tight=True)
