"""Another call between a forward and its backward, or after them, spoils nothing."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.elsewhere import movable_slots
from gradconf.failure import CheckFailed, failure
from gradconf.function.attempts import attempt, overriding
from gradconf.function.effort import Limit, limiting
from gradconf.function.graph import Graph, function_of, operator_name
from gradconf.function.repeats import distances
from gradconf.function.space import is_float, is_strided
from gradconf.function.state import same_values
from gradconf.trials import advising, has_backward, raising

_KEPT = 0.75  # of each element's distance from a centre: far more change than any rounding
_SCALED = 1 - 2.0**-6  # for equal elements: two steps of bfloat16, and yet close to the input
_SHARED = (
    "A layer that is used twice, two views of a batch, and pipelined micro-batches all do that.",
    "Keep what backward needs on ctx, in tensors of its own, and not in a shared workspace.",
)

Pass = tuple[list[Tensor], list[Tensor]]  # the tensors of a forward pass, and its results


def run(call: Call) -> None:
    __tracebackhide__ = True
    if not has_backward(call) or not call.subject.differentiable:
        return
    if call.reverse.unsteadiness and "backward_ad" in call.usable:
        return  # which reports it
    try:
        with limiting(call.binding) as limit:
            for mirrored in (True, False):
                if _interleave(call, _other_batch(call, mirrored), limit):
                    return
            _interleave(call, call.binding.tensors, limit)
    finally:
        call.subject.forget_results()


def _interleave(call: Call, tensors: list[Tensor], limit: Limit) -> bool:
    """Both forward passes, then both backward passes. Returns whether `tensors` were accepted."""
    __tracebackhide__ = True
    subject, results = call.subject, call.reverse.graph()
    value = subject.outputs.flatten(results)
    # As in training, the second call meets the first one's state, and draws other numbers.
    with overriding(call.binding, "reset", lambda: None):
        later = attempt(limit(subject.run), tensors)
    if isinstance(later, Exception):
        subject.forget_results()
        return False
    if not same_values(after := subject.outputs.flatten(results), value):
        raise _reused(subject.outputs.place(int(distances(after, value).argmax())).path, "call")

    returned = _first_backward(call, results)
    copies = [each.clone() for _, each in returned]
    error = attempt(_backward, call, tensors, later)
    for (name, gradient), copy in zip(returned, copies, strict=True):
        if not same_values(gradient, copy):
            raise _reused(name, "backward pass")
    if not isinstance(error, Exception):
        return True
    if isinstance(attempt(lambda: _backward(call, tensors, subject.run(tensors))), Exception):
        return False
    raise raising("backward raises after the backward pass of another call", error, *_SHARED)


def _first_backward(call: Call, results: list[Tensor]) -> list[tuple[str, Tensor]]:
    """Require the plain gradient. Returns the tensors that backward handed over, with names."""
    __tracebackhide__ = True
    subject, when = call.subject, "when another call comes between forward and backward"
    returned: list[tuple[str, Tensor | None]] = []

    def watch(node: Any) -> Any:
        name = f"a gradient that {operator_name(function_of(node))} returned"
        return node.register_hook(lambda found, _: returned.extend((name, g) for g in found))

    with ExitStack() as hooks:
        for node in Graph(results).custom_nodes if call.binding.functions else ():
            hooks.callback(watch(node).remove)
        gradients = attempt(subject.pull_back, results, call.cotangents())
    if isinstance(gradients, Exception):
        raise raising(f"backward raises {when}", gradients, *_SHARED)
    actual = subject.flatten_gradients(gradients)
    if not torch.equal(actual, call.plain.gradient):
        with advising(*_SHARED):
            call.require_same_gradient(actual, call.plain.gradient, when)
    names = [f"the gradient of {part.path}" for part in subject.inputs.parts]
    named = {id(g): (name, g) for name, g in (*returned, *zip(names, gradients, strict=True))}
    return [(name, g) for name, g in named.values() if g is not None and is_strided(g)]


def _backward(call: Call, tensors: Sequence[Tensor], results: list[Tensor]) -> None:
    binding, cotangents = call.binding, [torch.ones_like(each) for each in results]
    binding.gradients(results, cotangents, tensors, binding.variables)


def _reused(what: str, by: str) -> CheckFailed:
    return failure(
        "mutation",
        f"a later {by} overwrote {what}",
        "Autograd and the caller keep that tensor, so a layer that is used twice, or gradients",
        "that accumulate, would get the later values. Return a new tensor, not a reused buffer.",
    )


def _other_batch(call: Call, mirrored: bool) -> list[Tensor]:
    """Other arguments for the same parameters. Indices stay, since no others are surely valid."""
    binding = call.binding
    slots = movable_slots(call) or [
        slot
        for slot, kept in binding.kept.items()
        if slot < binding.argument_count and is_float(kept.values) and kept.values.numel()
    ]
    others = {slot: _other_values(binding.values(slot), mirrored) for slot in slots}
    return call.subject.with_leaves(
        {slot: t.requires_grad_(binding.tensors[slot].requires_grad) for slot, t in others.items()}
    )


def _other_values(values: Tensor, mirrored: bool) -> Tensor:
    """Mirrored and drawn toward a point above their mean, values get another order, scale and mean,
    yet keep their range, and a matrix stays positive definite. Only scaled, they also keep their
    order and their zeros.
    """
    if mirrored and values.numel() > 1:
        finite = values.nan_to_num(0, 0, 0).reshape(-1)
        centre = finite.mean() / 2 + finite[finite.real.argmax()] / 2
        other = values.flip(tuple(range(values.dim()))).mul_(_KEPT).add_(centre, alpha=1 - _KEPT)
        if not torch.equal(other, values):
            return other
    return values * _SCALED
