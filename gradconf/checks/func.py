"""`torch.func.vjp` and `torch.func.jvp` agree with autograd."""

import torch

from gradconf.call import Call
from gradconf.function.forward import load_forward_ad
from gradconf.function.unsupported import TRANSFORM, asking_for


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject, outputs, _ = call.subject, call.subject.outputs, call.plain
    if not subject.differentiable:
        return
    function = subject.as_function_of(call.binding.variables)
    # On fresh leaves, since torch.func cannot see a tensor that a closure holds.
    leaves = [leaf.detach().requires_grad_() for leaf in subject.leaves]
    primals = tuple(leaf.detach() for leaf in leaves)
    with asking_for("torch.func.vjp", TRANSFORM):
        values, pull_back = torch.func.vjp(function, *primals)[:2]
        gradients = pull_back(tuple(call.cotangents()))
    results, cotangents = function(*leaves), call.cotangents()
    used = [n for n, each in enumerate(results) if each.requires_grad]
    found = torch.autograd.grad(
        [results[n] for n in used],
        leaves,
        [cotangents[n] for n in used],
        allow_unused=True,
        retain_graph=True,
    )
    when = "under torch.func.vjp"
    call.require_same_output(outputs.flatten(values), subject.value, when)
    actual, expected = map(subject.flatten_gradients, (gradients, found))
    call.require_same_gradient(actual, expected, when)

    if "forward_ad" in call.usable:
        direction = call.draws.vector(subject.inputs.size)
        load_forward_ad()
        with asking_for("torch.func.jvp", TRANSFORM):
            tangents = tuple(subject.inputs.split(direction.clone()))
            actual = outputs.flatten(torch.func.jvp(function, primals, tangents)[1])
        expected = call.forward.product(direction)
        if not call.forward.captured:
            call.require_same_tangent(actual, expected, "under torch.func.jvp")
