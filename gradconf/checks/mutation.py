"""Backward leaves `grad_output`, the inputs and the outputs alone."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from gradconf.call import Call
from gradconf.failure import overwritten
from gradconf.function.graph import Graph, function_of, operator_name
from gradconf.function.reverse import require_inputs_intact
from gradconf.function.space import is_strided
from gradconf.function.state import same_values
from gradconf.function.unsupported import is_refusal


def run(call: Call) -> None:
    __tracebackhide__ = True
    call.require_honest_forward()
    subject = call.subject
    results = subject.results
    before = [each.detach().clone() for each in results]
    cotangents, intact = call.cotangents(), call.cotangents()
    culprits: list[str] = []
    with ExitStack() as hooks:
        for node in Graph(results).custom_nodes:
            _watch(node, culprits, hooks)
        try:
            call.reverse.observed(results, cotangents)
        except RuntimeError as error:
            if not is_refusal(error):  # which is for backward_ad to report
                raise
    require_inputs_intact(subject)
    for position, part in enumerate(subject.outputs.parts):
        if not same_values(cotangents[position], intact[position]):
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
        copies.extend((g, g.clone()) for g in gradients if g is not None and is_strided(g))

    def compare(*gradients: object) -> None:
        if not all(same_values(*pair) for pair in copies):
            culprits.append(operator_name(function_of(node)))

    hooks.callback(node.register_prehook(remember).remove)
    hooks.callback(node.register_hook(compare).remove)
