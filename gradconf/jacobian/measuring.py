"""How far rounding can move a twin's results, measured by running it in other arithmetics."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from torch import Tensor

from gradconf.function.arithmetic import HALVES, Grid
from gradconf.function.subject import Subject
from gradconf.function.twin import Refused, Twin
from gradconf.jacobian.agreement import NEARER, Agreement
from gradconf.oracles.rounding import SINGLE, Grade, finest_grids

_RUNS = 8  # on other grids. Half of the largest change in so many is about one deviation
_COARSER = 3  # bits, for the runs that look for kinks within reach of rounding
# Of the most that rounding may excuse. In bfloat16 they are 2.5%, which a term that is missing from
# a row of a thousand exceeds, and 1%, a few times what rounding does to well-scaled inputs.
_SIZABLE, _SENSITIVE = 0.25, 0.1
_TRUNCATED = 0.72  # roundings that a truncation takes off on average: 1 / (2 ln 2)
_LOPSIDED = 8  # outputs too small for each that is too large: by chance, under 1 time in 250

Open = Mapping[int, Agreement]  # by their place among the results


class Measuring(NamedTuple):
    """`results` gives the tensors that are compared, for any twin.

    `eager` gives the reference in the function's own dtypes. It is `None` without a reference.
    """

    subject: Subject
    twin: Twin
    eager: Callable[[], Twin | None] | None
    results: Callable[[Twin], Sequence[Tensor]]

    def steps(self, open_: Open, grade: Grade) -> Iterator[None]:
        """Learn more about rounding, step by step, for as long as some tensor needs it."""
        __tracebackhide__ = True
        if found := self._eagerly():
            for number, each in open_.items():
                each.allow_for(found[number])
                each.accept(found[number])
            yield
        elif found := self.with_narrow_operators():
            for number, each in open_.items():
                each.allow_for_operators(found[number])
            yield
        for run, grid in enumerate(grade.grids(_RUNS), 1):
            with suppress(Refused):  # as at the edge of a domain
                found = self._on(grid)
                for number, each in open_.items():
                    each.allow_for(found[number], 1 / 2 if self.eager else 1)
            if run.bit_count() == 1:  # judging costs as much as a run
                yield
        if self.subject.dtype in HALVES and self._truncates():
            with suppress(Refused):
                found = self._on(next(grade.grids(1))._replace(loss=_TRUNCATED * grade.relative))
                for number, each in open_.items():
                    each.allow_for(found[number])
            yield
        for grid in grade.grids(_RUNS // 2, _COARSER):
            with suppress(Refused):
                far, near = (self._bends(open_, grid, side) for side in (1, 1 / NEARER))
                for number, each in open_.items():
                    each.allow_for_jumps(far[number], near[number])
            yield
        if self.eager is not None and grade.bits >= SINGLE.bits:
            self._measure_the_function(open_)
            yield

    def with_narrow_operators(self) -> Sequence[Tensor]:
        """The wider version's results with what torch's operators lose inside, out of any sight."""
        __tracebackhide__ = True
        if self.eager is None and self.subject.dtype in HALVES:
            with suppress(Refused), self.twin.rounding_to(self.subject.dtype):
                return self.results(self.twin)
        return ()

    def is_blind(self, grade: Grade) -> bool:
        """Whether nothing tells how far rounding moves the results, since no other run works."""
        __tracebackhide__ = True
        with suppress(Refused):
            return not (self.eager or self._on(next(grade.grids(1))))
        return True

    def is_hidden(self, agreement: Agreement, number: int, grade: Grade) -> bool:
        """Whether a sizable error, which the reference in the same dtype does not make, is excused
        only because the result is so sensitive to the inputs' last digits.
        """
        __tracebackhide__ = True
        if self.eager is None or agreement.is_resolved(_SIZABLE * grade.resolved):
            return False
        if not (found := self._eagerly()) or agreement.is_as_close_as(found[number]):
            return False
        with suppress(Refused):
            near = self._on(next(grade.grids(1))._replace(side=1 / NEARER))[number]
            return agreement.sensitivity(near) > _SENSITIVE * grade.resolved
        return False

    def is_residue(self, agreement: Agreement, number: int) -> bool:
        """Whether a tensor is zero, and the twin's result only what its own rounding has left."""
        __tracebackhide__ = True
        for grid in finest_grids(self.twin.binding.wide):
            with suppress(Refused):
                if agreement.is_residue(self._on(grid)[number]):
                    return True
        return False

    def _truncates(self) -> bool:
        """Whether the function rounds towards zero, as its outputs show."""
        apart = self.subject.value.abs() - self.twin.subject.value.abs()
        return int((apart < 0).sum()) > _LOPSIDED * (1 + int((apart > 0).sum()))

    def _eagerly(self) -> Sequence[Tensor]:
        __tracebackhide__ = True
        with suppress(Refused):
            if self.eager is not None and (eager := self.eager()) is not None:
                return self.results(eager)
        return ()

    def _bends(self, open_: Open, grid: Grid, side: float) -> dict[int, Tensor]:
        __tracebackhide__ = True
        ahead, behind = (self._on(grid._replace(side=each)) for each in (side, -side))
        return {n: each.bend(ahead[n], behind[n]) for n, each in open_.items()}

    def _on(self, grid: Grid) -> Sequence[Tensor]:
        __tracebackhide__ = True
        with self.twin.rounding_to(grid):
            return self.results(self.twin)

    def _measure_the_function(self, open_: Open) -> None:
        """It may be right, and yet lose more digits than the reference's algorithm does."""
        __tracebackhide__ = True
        subject = self.subject
        with suppress(Refused), ExitStack() as undo:
            itself = Twin(subject, subject.binding.func, None, undo)
            for grid in finest_grids(subject.dtype.to_real(), _RUNS):
                with itself.rounding_to(grid):
                    found = self.results(itself)
                for number, each in open_.items():
                    each.allow_for_own(found[number])
