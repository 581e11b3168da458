"""A backward pass over a batch of `grad_output`s equals one pass for each."""

import torch

from gradconf.call import Call
from gradconf.function.unsupported import unsupported


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject = call.subject
    for output, part in enumerate(subject.outputs.parts):
        batch = [call.draws.vector(part.size) for _ in range(2)]
        stacked = torch.stack([part.shaped(weights) for weights in batch])
        try:
            found = subject.pull_back([subject.results[output]], [stacked], is_grads_batched=True)
        except Exception as error:
            raise unsupported("a batched backward pass (vmap)", error) from error
        for member, weights in enumerate(batch):
            actual = subject.flatten_gradients([g if g is None else g[member] for g in found])
            when = f"when the backward pass from {part.path} is batched"
            expected = call.reverse.product(output, weights)
            call.require_same_gradient(actual, expected, when, tight=True)
