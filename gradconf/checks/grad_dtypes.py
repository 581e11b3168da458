"""Each gradient has the dtype of its input, and a tangent is complex just where its output is."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import failure
from gradconf.function.graph import Graph, function_of, operator_name
from gradconf.function.unsupported import asking_for


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" in call.usable:
        _gradients(call)
    if "forward_ad" in call.usable:
        _tangents(call)


def _gradients(call: Call) -> None:
    __tracebackhide__ = True
    subject, results = call.subject, call.reverse.graph()
    faults: list[str] = []
    with ExitStack() as hooks:
        for node in Graph(results).custom_nodes:
            _watch(node, faults, hooks)
        gradients = subject.pull_back(results, call.cotangents())
    if faults:
        advice = "Autograd casts it back, but the lost digits stay lost."
        raise failure("wrong_gradient", faults[0], advice)
    for part, gradient in zip(subject.inputs.parts, gradients, strict=True):
        if gradient is not None and gradient.dtype != part.dtype:
            raise failure(
                "wrong_gradient",
                f"{part.path} is {part.dtype}, but its gradient is {gradient.dtype}",
                input=part.path,
            )


def _watch(node: Any, faults: list[str], hooks: ExitStack) -> None:
    """Autograd casts what a Function returns before any hook sees it, so look in between."""
    returned: list[Any] = []
    original = node.apply

    def apply(*arguments: Any) -> Any:
        result = original(*arguments)
        found = result if isinstance(result, tuple) else (result,)
        returned[:] = [e for e, needed in zip(found, node.needs_input_grad, strict=False) if needed]
        return result

    def compare(cast: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> None:
        wanted = [e for e, edge in zip(cast, node.next_functions, strict=True) if edge[0]]
        for raw, final in zip(returned, wanted, strict=False):
            # A wider dtype loses nothing, and neither does the dtype of a `grad_output`.
            if isinstance(raw, Tensor) and final is not None and _is_coarser(raw, final, *incoming):
                faults.append(
                    f"the backward of {operator_name(function_of(node))} returns a gradient in "
                    f"{raw.dtype} for an input in {final.dtype}"
                )

    node.apply = apply
    hooks.callback(delattr, node, "apply")
    hooks.callback(node.register_hook(compare).remove)


def _is_coarser(tensor: Tensor, *others: Tensor | None) -> bool:
    eps = torch.finfo(tensor.dtype).eps
    return all(eps > torch.finfo(each.dtype).eps for each in others if each is not None)


def _tangents(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    with asking_for("forward-mode AD"):
        tangents = call.forward.push(call.draws.tensors(subject.inputs))
    for part, tangent in zip(subject.outputs.parts, tangents, strict=True):
        if tangent is not None and tangent.is_complex() != part.dtype.is_complex:
            raise failure(
                "wrong_gradient",
                f"{part.path} is {part.dtype}, but its tangent is {tangent.dtype}",
                output=part.path,
            )
