"""A backward pass over a batch of `grad_output`s equals one pass for each."""

from functools import partial

from gradconf.call import Call
from gradconf.function.unsupported import BATCHING, asking_for
from gradconf.groups import groups, listed, narrowing


def run(call: Call) -> None:
    __tracebackhide__ = True
    for outputs in groups(range(len(call.subject.outputs.parts))):
        narrowing(partial(_batch, call), outputs)


def _batch(call: Call, outputs: list[int]) -> None:
    __tracebackhide__ = True
    subject, results = call.subject, call.reverse.graph()
    parts = [subject.outputs.parts[output] for output in outputs]
    batches = [call.draws.batch(part) for part in parts]
    with asking_for("a batched backward pass (vmap)", BATCHING):
        chosen, copies = [results[output] for output in outputs], [e.clone() for e in batches]
        found = subject.pull_back(chosen, copies, is_grads_batched=True)
        members = [[g if g is None else g[member] for g in found] for member in range(2)]
    when = f"when the backward pass from {listed([part.path for part in parts])} is batched"
    for member, gradients in enumerate(members):
        alone = {n: batch[member] for n, batch in zip(outputs, batches, strict=True)}
        actual = subject.flatten_gradients(gradients)
        expected = call.gradient({n: each.clone() for n, each in alone.items()})
        call.require_same_gradient(actual, expected, when, alone, tight=True)
