"""Reverse mode agrees with finite differences."""

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import CheckFailed, failure
from gradconf.function.space import dense
from gradconf.function.unsupported import is_refusal, unsupported


def run(call: Call) -> None:
    __tracebackhide__ = True
    try:
        if problem := _fault_at_zero(call):
            call.derivatives.search(call.reverse, call.argument_columns)  # an entry says more
            raise problem
        call.compare_jacobians(call.reverse, call.argument_columns)
    except RuntimeError as error:
        if is_refusal(error):
            raise unsupported("reverse-mode AD", error) from error
        raise


def _fault_at_zero(call: Call) -> CheckFailed | None:
    """A Jacobian says all about a backward only if that is linear in `grad_output`."""
    __tracebackhide__ = True
    subject = call.subject
    zeros = [each.new_zeros(each.shape) for each in subject.results]
    gradients = subject.pull_back(subject.results, zeros)
    for part, leaf, gradient in zip(subject.inputs.parts, subject.leaves, gradients, strict=True):
        if gradient is None:
            continue
        may_be_sparse = part.start in call.parameter_columns  # as in Embedding(sparse=True)
        if (
            gradient.layout != torch.strided
            and _form(gradient) != _form(leaf)
            and not may_be_sparse
        ):
            return failure(
                "wrong_gradient",
                f"the gradient of {part.path} is {_form(gradient)}, but it is {_form(leaf)}",
                input=part.path,
            )
        values = dense(gradient)
        if values.any() and not (call.settings.masked and (values.abs() <= 1e-8).all()):
            return failure(
                "wrong_gradient",
                f"the gradient of {part.path} is not zero when grad_output is",
                "Hint: backward must multiply by grad_output.",
                input=part.path,
            )
    return None


def _form(tensor: Tensor) -> str:
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return str(tensor.layout)
    return f"{tensor.layout} (sparse_dim={tensor.sparse_dim()}, dense_dim={tensor.dense_dim()})"
