"""`torch.func.vjp` and `torch.func.jvp` agree with autograd."""

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.function.modes import load_forward_ad
from gradconf.function.unsupported import unsupported


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    if not subject.differentiable:
        return
    function = subject.as_function_of(call.binding.variables)
    # On fresh leaves, since torch.func cannot see a tensor that a closure holds.
    leaves = [leaf.detach().requires_grad_() for leaf in subject.leaves]
    primals = tuple(leaf.detach() for leaf in leaves)
    results = function(*leaves)
    product = sum(
        (each * weights.conj()).real.sum()
        for each, weights in zip(results, call.cotangents, strict=True)
    )
    assert isinstance(product, Tensor)
    expected = subject.flatten_gradients(
        torch.autograd.grad(product, leaves, allow_unused=True, retain_graph=True)
    )
    try:
        values, pull_back = torch.func.vjp(function, *primals)[:2]
        gradients = pull_back(tuple(call.cotangent_copies()))
    except Exception as error:
        raise unsupported("torch.func.vjp", error) from error
    outputs, when = subject.outputs, "under torch.func.vjp"
    call.require_same(outputs.flatten(values), subject.value, outputs, "{}", when)
    call.require_same_gradient(subject.flatten_gradients(gradients), expected, when)

    if "forward_ad" in call.usable:
        direction = call.draws.vector(subject.inputs.size)
        load_forward_ad()
        try:
            tangents = tuple(subject.inputs.split(direction.clone()))
            found = outputs.flatten(torch.func.jvp(function, primals, tangents)[1])
        except Exception as error:
            raise unsupported("torch.func.jvp", error) from error
        expected = call.forward.product(direction)
        if not call.forward.captured:
            call.require_same(found, expected, outputs, "the tangent of {}", "under torch.func.jvp")
