"""Forward mode over a batch of tangents equals one pass for each."""

from functools import partial

import torch
from torch import Tensor
from torch._vmap_internals import _vmap  # the one behind a vectorized `jacobian`

from gradconf.call import Call
from gradconf.function.unsupported import BATCHING, asking_for
from gradconf.groups import groups, listed, narrowing


def run(call: Call) -> None:
    __tracebackhide__ = True
    parts = enumerate(call.subject.inputs.parts)
    arguments = [n for n, part in parts if part.size and part.start in call.argument_columns]
    for inputs in groups(arguments) if call.subject.outputs.size else ():
        narrowing(partial(_batch, call), inputs)


def _batch(call: Call, inputs: list[int]) -> None:
    __tracebackhide__ = True
    every, outputs = call.subject.inputs.parts, call.subject.outputs
    parts = [every[n] for n in inputs]

    def push(*tangents: Tensor) -> tuple[Tensor, ...]:
        __tracebackhide__ = True
        given = dict(zip(inputs, tangents, strict=True))
        found = call.forward.push([given.get(n) for n in range(len(every))])
        return tuple(
            torch.zeros(part.shape, dtype=part.dtype, device=part.device) if each is None else each
            for part, each in zip(outputs.parts, found, strict=True)
        )

    batches = [call.draws.batch(part) for part in parts]
    alone = [
        outputs.flatten(push(*member)) for member in zip(*map(torch.clone, batches), strict=True)
    ]
    with asking_for("batched tangents (vmap)", BATCHING):
        together = _vmap(push)(*batches)
    when = f"when the tangent of {listed([part.path for part in parts])} is batched"
    for member, expected in zip(zip(*together, strict=True), alone, strict=True):
        call.require_same_tangent(outputs.flatten(member), expected, when, tight=True)
