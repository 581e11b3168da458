"""Following what probes found to one entry, and failing if that entry fails by itself."""

from math import inf

import torch

from gradconf.failure import CheckFailed
from gradconf.function.draws import spot
from gradconf.function.modes import Mode, Reverse
from gradconf.numerics.careful import CarefulProber, Finding
from gradconf.numerics.entries import Judge
from gradconf.numerics.locate import locate, locate_column, locate_kink
from gradconf.numerics.tolerance import Tolerance


class Search:
    def __init__(
        self, mode: Mode, tolerance: Tolerance, columns: range, careful: CarefulProber
    ) -> None:
        self._mode = mode
        self._subject = mode.subject
        self._tolerance = tolerance
        self._columns = columns
        self._careful = careful

    def confirm(self, finding: Finding) -> None:
        __tracebackhide__ = True
        if problem := self._follow(finding):
            raise problem

    def check_zeros(self) -> None:
        __tracebackhide__ = True
        if isinstance(self._mode, Reverse) and self._tolerance.is_double:
            _raise_if_wrong(self._follow(self._careful.examine_zeros(self._mode)))

    def spot_check(self) -> None:
        """Dense tangents never reach code that treats zeros specially, so try a one-hot one."""
        __tracebackhide__ = True
        _raise_if_wrong(self._judge(range(self._subject.outputs.size), spot(self._columns)))

    def root_of(self, error: CheckFailed) -> CheckFailed:
        """An infinite slope at one point spreads NaN over entries that are not at fault."""
        if error.analytical is None or abs(error.analytical) < inf or error.cause == "kink":
            return error
        problem = self._at_noisiest_row()
        return problem if problem and problem.cause == "kink" else error

    def _follow(self, finding: Finding) -> CheckFailed | None:
        if not finding.differing:
            return None if finding.within_noise else self._at_noisiest_row()
        row, column = locate(self._mode, self._tolerance, self._columns, *finding.differing)
        return self._judge(self._subject.outputs.place(row).positions, column)

    def _at_noisiest_row(self) -> CheckFailed | None:
        found = self._careful.noisiest()
        if found is None:
            return None
        measured, row = found
        rows = self._subject.outputs.place(row).positions
        where = (self._tolerance, self._columns, measured.direction, row)
        return self._judge(rows, locate_kink(self._subject, *where)) or self._judge(
            rows, locate_column(self._mode, *where)
        )

    def _judge(self, rows: range, column: int) -> CheckFailed | None:
        columns = self._subject.inputs.place(column).positions
        analytical = torch.stack([self._mode.entries(rows, each) for each in columns], dim=1)
        scale = self._careful.scale if self._tolerance.follows_noise else 0.0
        judge = Judge(self._mode, self._tolerance, scale)
        return next(judge.failures(rows, columns, analytical), None)


def _raise_if_wrong(problem: CheckFailed | None) -> None:
    """For an extra look, after probes have passed with better steps than one entry is allowed."""
    __tracebackhide__ = True
    if problem and problem.cause == "wrong_gradient":
        raise problem
