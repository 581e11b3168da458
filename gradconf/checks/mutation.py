"""Backward leaves `grad_output`, the inputs and the outputs alone."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import overwritten
from gradconf.function.graph import custom_nodes
from gradconf.function.modes import require_inputs_intact
from gradconf.function.state import same_values
from gradconf.function.unsupported import is_refusal


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    results = subject.results
    before = [each.detach().clone() for each in results]
    cotangents = call.cotangent_copies()
    culprits: list[str] = []
    with ExitStack() as hooks:
        for node in custom_nodes(results):
            _watch(node, culprits, hooks)
        try:
            subject.pull_back(results, cotangents)
        except RuntimeError as error:
            if not is_refusal(error):  # which is for backward_ad to report
                raise
    require_inputs_intact(subject)
    for position, part in enumerate(subject.outputs.parts):
        if not same_values(cotangents[position], call.cotangents[position]):
            raise overwritten(f"the grad_output of {part.path}")
        if not same_values(results[position].detach(), before[position]):
            subject.forget_results()
            raise overwritten(part.path)
    if culprits:
        raise overwritten(f"the grad_output of {culprits[0]}")


def _watch(node: Any, culprits: list[str], hooks: ExitStack) -> None:
    """Deep in a graph, a custom Function gets a `grad_output` that we did not make."""
    copies: list[tuple[Tensor, Tensor]] = []

    def remember(gradients: tuple[Tensor | None, ...]) -> None:
        copies.extend(
            (g, g.clone()) for g in gradients if g is not None and g.layout == torch.strided
        )

    def compare(*gradients: object) -> None:
        if not all(same_values(*pair) for pair in copies):
            culprits.append(node._forward_cls.__name__)

    hooks.callback(node.register_prehook(remember).remove)
    hooks.callback(node.register_hook(compare).remove)
