"""Reverse mode agrees with finite differences."""

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import CheckFailed, failure
from gradconf.function.space import dense, largest, zeros_for
from gradconf.function.unsupported import asking_for

_MASKED_ZERO = 1e-8  # under `masked`, torch compares with `allclose`


def run(call: Call) -> None:
    __tracebackhide__ = True
    call.require_honest_forward()
    with asking_for("reverse-mode AD"):
        call.reverse.require_repeatable()
        if problem := _fault_at_zero(call):
            call.derivatives.search(call.reverse, call.argument_columns)  # an entry says more
            raise problem
        call.compare_jacobians(call.reverse, call.argument_columns)


def _fault_at_zero(call: Call) -> CheckFailed | None:
    """A Jacobian says all about a backward only if that is linear in `grad_output`."""
    __tracebackhide__ = True
    subject, results = call.subject, call.reverse.graph()
    gradients = subject.pull_back(results, zeros_for(results))
    for part, leaf, gradient in zip(subject.inputs.parts, subject.leaves, gradients, strict=True):
        if gradient is None:
            continue
        if torch.strided not in (gradient.layout, leaf.layout) and _form(gradient) != _form(leaf):
            return failure(
                "wrong_gradient",
                f"the gradient of {part.path} is {_form(gradient)}, but it is {_form(leaf)}",
                input=part.path,
            )
        values = dense(gradient)
        if values.count_nonzero() and not (
            call.settings.masked and largest(values.abs()) <= _MASKED_ZERO
        ):
            return failure(
                "wrong_gradient",
                f"the gradient of {part.path} is not zero when grad_output is",
                "Hint: backward must multiply by grad_output.",
                input=part.path,
            )
    return None


def _form(tensor: Tensor) -> str:
    if tensor.is_mkldnn or tensor.is_nested:
        return str(tensor.layout)
    return f"{tensor.layout} (sparse_dim={tensor.sparse_dim()}, dense_dim={tensor.dense_dim()})"
