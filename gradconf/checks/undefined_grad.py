"""An undefined gradient or tangent is treated as zero."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import failure
from gradconf.function.attempts import attempt, overriding
from gradconf.function.graph import Graph
from gradconf.function.space import dense, zeros_for
from gradconf.function.unsupported import UNDEFINED, asking_for
from gradconf.groups import groups, listed, narrowing

# Torch's own node, which hands back no gradient. It copies its input, so it gets only a sum.
_Undefined: Callable[[], Callable[[Tensor], Tensor]] = vars(torch._C)["_functions"].UndefinedGrad
_LARGE = 2**15  # inputs, from which a pass takes longer than raising an error through autograd


class _Seen(Exception):
    """Ends a backward pass before it does any work."""


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    if "backward_ad" in call.usable and subject.differentiable:
        outputs = range(len(subject.outputs.parts))
        if not _is_filled_with_zeros(call):
            _backward(call, list(outputs))
        for group in groups(outputs) if len(outputs) > 1 else ():
            narrowing(partial(_backward, call), group)
    # With one input there is no other whose tangent could meet an undefined one.
    if "forward_ad" in call.usable and len(subject.leaves) > 1:
        for group in groups(range(len(subject.leaves))):
            narrowing(partial(_forward, call), group)


def _is_filled_with_zeros(call: Call) -> bool:
    """Whether a large Function gets zeros for it, so that `backward_ad` has made this very pass."""
    __tracebackhide__ = True
    subject = call.subject
    if subject.inputs.size < _LARGE or not call.binding.functions:
        return False
    result, *others = call.reverse.graph()
    if others or result.grad_fn not in Graph([result]).custom_nodes:
        return False

    are_defined: list[bool] = []

    def stop(*gradients: Tensor | None) -> None:
        are_defined.extend(each is not None for each in gradients)
        raise _Seen

    with overriding(result.grad_fn, "apply", stop):
        attempt(_pull_back, call, {0})  # the real pass reports any other error
    return bool(are_defined) and all(are_defined)


def _pull_back(call: Call, undefined: set[int]) -> Sequence[Tensor | None]:
    __tracebackhide__ = True
    results = [
        _Undefined()(each.sum() if _has_sums(each) else each) if n in undefined else each
        for n, each in enumerate(call.reverse.graph())
    ]
    return call.subject.pull_back(results, zeros_for(results))


def _backward(call: Call, undefined: list[int]) -> None:
    __tracebackhide__ = True
    subject = call.subject
    paths = listed([subject.outputs.parts[position].path for position in undefined])
    with asking_for(f"an undefined gradient for {paths}", UNDEFINED):
        gradients = _pull_back(call, set(undefined))
    for part, gradient in zip(subject.inputs.parts, gradients, strict=True):
        if gradient is not None and dense(gradient).any():
            raise failure(
                "wrong_gradient",
                f"the gradient of {part.path} is not zero when that of {paths} is undefined",
                input=part.path,
            )


def _has_sums(tensor: Tensor) -> bool:
    return tensor.itemsize > 1 and tensor.dtype is not torch.complex32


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
    actual = actual.where(actual.isfinite() | expected.isfinite(), expected)  # zero times infinity
    paths = listed([subject.inputs.parts[position].path for position in undefined])
    when = f"when {paths} has no tangent instead of a zero one"
    call.require_same_tangent(actual, expected, when, tight=True)
