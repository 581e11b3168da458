"""The full Jacobian, for what probes cannot decide and for what is too small to need them."""

from itertools import islice

from gradconf.function.modes import Mode, Reverse
from gradconf.function.space import largest
from gradconf.numerics.entries import Judge
from gradconf.numerics.progress import with_progress
from gradconf.numerics.tolerance import Tolerance

_MOST_UNDECIDED = 16
_REPEATED = 4  # rows that are computed twice; with more rows, probes have repeated them all
_BLOCK = 32  # columns that are judged together; even, to keep complex elements whole


def sweep(mode: Mode, tolerance: Tolerance, columns: range) -> None:
    __tracebackhide__ = True
    subject = mode.subject
    rows = range(subject.outputs.size)
    analytical = subject.value.new_empty((len(rows), len(columns)))
    if isinstance(mode, Reverse):
        for row in with_progress(rows, "backward passes"):
            gradient = mode.row(row, twice=row < _REPEATED)
            analytical.select(0, row).copy_(gradient.narrow(0, columns.start, len(columns)))
    else:
        for column in with_progress(columns, "forward passes"):
            analytical[:, column - columns.start] = mode.product(subject.inputs.unit(column))

    scale = largest(analytical.nan_to_num(0, 0, 0)) if tolerance.follows_noise else 0.0
    judge = Judge(mode, tolerance, scale)
    blocks = [
        range(start, min(start + _BLOCK, part.stop))
        for part in subject.inputs.parts
        if part.start in columns
        for start in range(part.start, part.stop, _BLOCK)
    ]
    failures = (
        problem
        for block in with_progress(blocks, "finite differences")
        for problem in judge.failures(
            rows, block, analytical.narrow(1, block.start - columns.start, len(block))
        )
    )
    undecided = []
    for problem in islice(failures, _MOST_UNDECIDED):
        if problem.cause == "wrong_gradient":  # it outranks a kink that came before it
            raise problem
        undecided.append(problem)
    if undecided:
        raise undecided[0]
