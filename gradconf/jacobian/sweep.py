"""The full Jacobian, for what probes cannot decide and for what is too small to need them."""

from itertools import islice

import torch

from gradconf.jacobian.blocks import Blocks
from gradconf.jacobian.bound import MOST_PROBES
from gradconf.jacobian.judge import Judge
from gradconf.jacobian.linearity import disagreement
from gradconf.jacobian.modes import ByRows, Jacobian
from gradconf.jacobian.progress import with_progress
from gradconf.jacobian.quick import QuickProbes
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import Tolerance
from gradconf.jacobian.verdict import Shown, Verdict

_MOST_UNDECIDED = 16  # entries after which no bug is looked for; each takes a hundred evaluations
_BLOCK = 32  # columns that are judged together; even, to keep complex elements whole


def in_parts(
    jacobian: Jacobian, tolerance: Tolerance, judge: Judge, columns: range
) -> Verdict | None:
    """Spare most of a long sweep: prove single inputs by probes, and the rest in blocks of rows."""
    __tracebackhide__ = True
    subject, differences = jacobian.subject, jacobian.differences
    spans = {
        number: range(part.start, part.stop)
        for number, part in enumerate(subject.inputs.parts)
        if part.size and part.start in columns
    }
    for number, span in list(spans.items()) if len(spans) > 1 else ():
        if len(span) > MOST_PROBES:
            probes = QuickProbes(differences, tolerance, span, "probes of single inputs")
            if probes.prove(jacobian, len(span) // MOST_PROBES):
                del spans[number]
    if not spans:
        return Verdict(Shown.PROVEN, route="probes of single inputs")
    left = [position for span in spans.values() for position in span]
    if not isinstance(jacobian, ByRows) or subject.outputs.size < len(left):
        return None
    known = [torch.cat(each, 1) for each in zip(*map(judge.expected, spans), strict=True)]
    positions = torch.tensor(left, device=subject.inputs.device)
    found = Blocks(jacobian, judge, positions, *known).verify()
    return found and found._replace(route="blocks of rows")


def sweep(jacobian: Jacobian, sizes: Sizes, judge: Judge, columns: range) -> Verdict:
    __tracebackhide__ = True
    subject = jacobian.subject
    vector, product = jacobian.sample(columns)
    rows = range(subject.outputs.size)
    analytical = jacobian.entries(rows, columns)
    blocks = [
        range(start, min(start + _BLOCK, part.stop))
        for part in subject.inputs.parts
        if part.start in columns
        for start in range(part.start, part.stop, _BLOCK)
    ]
    failures = (
        verdict
        for block in with_progress(blocks, "finite differences")
        for verdict in judge.failures(
            rows, block, analytical.narrow(1, block.start - columns.start, len(block))
        )
    )
    undecided = None
    for verdict in islice(failures, _MOST_UNDECIDED):
        if verdict.is_bug:  # it outranks a kink that came before it
            return verdict
        undecided = min(undecided or verdict, verdict, key=lambda each: each.rank)
    # One-hot vectors gave the entries. A dense one, as in training, must agree with them.
    summed, span = jacobian.times(analytical, vector, columns)
    whole, count = product[span.start : span.stop], len(jacobian.span(columns))
    found = disagreement(
        jacobian, sizes, vector, whole, [summed], count, "one-hot pieces", span.start
    )
    return found or undecided or Verdict(Shown.WITHIN_NOISE if judge.used_noise else Shown.PROVEN)
