"""The two oracles that need no finite differences of the function itself: a reference, and the
function's own version in a wider dtype.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from math import isclose

import torch

from gradconf.config.fields import Settings
from gradconf.explain import mismatches
from gradconf.failure import UNDECIDED, CheckFailed
from gradconf.function.draws import Draws
from gradconf.function.modes import Forward, Mode, Reverse, require_repeatable_values
from gradconf.function.space import largest
from gradconf.function.subject import Subject
from gradconf.function.twin import Refused, Twin, refusing, wider_dtypes
from gradconf.jacobian.against import Against
from gradconf.jacobian.ties import differ_only_at_ties
from gradconf.jacobian.tolerance import GROSS, Tolerance
from gradconf.jacobian.verdict import Entry, Route, Shown, Verdict
from gradconf.oracles.hidden_casts import rounds_unseen
from gradconf.oracles.reference import Reference, lost_output

# Of the largest element of a gradient: a smooth one moves less within a rounding of the inputs.
_JUMP = 0.05
_BETWEEN_KINKS = 2.0**-30  # a step well under the spacing of float32
_MANY = 2**10  # inputs, among which tracing each tie takes far longer than two passes to find any


class Twins:
    """`by_differences` checks another subject with the engine. Verdicts go to `verdicts`."""

    def __init__(
        self,
        subject: Subject,
        settings: Settings,
        tolerance: Tolerance,
        by_differences: Callable[[Subject, Mode, range], Verdict],
        verdicts: list[Verdict],
    ) -> None:
        self._subject, self._settings, self._tolerance = subject, settings, tolerance
        self._by_differences, self._verdicts = by_differences, verdicts
        self._shown_wider = Shown.PROVEN  # of the latest wider version that passed

    def by_reference(self, reference: Reference, mode: Mode, columns: range) -> bool:
        """Returns whether the reference can speak of these inputs."""
        __tracebackhide__ = True
        subject, before = self._subject, self._subject.binding.evaluations

        def compare(twin: Twin) -> bool:
            __tracebackhide__ = True
            if not reference.covers(twin, columns):
                return False
            if path := lost_output(twin, columns):
                raise mismatches.no_history(path)
            against = self._against(twin, reference.eager)
            found = against.outputs() or against.derivatives(mode, columns)
            shown = Shown.WRONG if found and found.why == "wrong" else Shown.IMPRECISE
            self._note("a reference", before, shown if found else Shown.PROVEN)
            if found is None:
                return True
            self._require_repeatable()
            if found.kind == "output" and (twin.has_drawn or subject.binding.random.has_drawn()):
                raise mismatches.other_draws(found)
            is_derivative = found.why == "wrong" and found.kind != "output"
            if is_derivative and differ_only_at_ties(subject, twin, mode, columns):
                raise mismatches.at_ties(found)
            raise mismatches.mismatch_failure(found, subject, "the reference")

        return reference.using(compare)

    def by_wider_dtype(self, mode: Mode, columns: range, *, is_all_torch: bool) -> None:
        """Raises for a verdict against the function, or for why no dtype gives a verdict."""
        __tracebackhide__ = True
        before, undecided = self._subject.binding.evaluations, None
        for dtype in wider_dtypes(self._subject):
            try:
                with ExitStack() as undo:
                    failed = self._by_dtype(dtype, mode, columns, undo, is_all_torch)
            except Refused as refusal:
                undecided = undecided or mismatches.no_wider_version(self._subject, dtype, refusal)
            except CheckFailed as error:
                if error.cause not in UNDECIDED:
                    raise
                # A version that ran says more than one that did not.
                undecided = error if undecided is None or undecided.__cause__ else undecided
            else:
                if failed:
                    raise failed
                self._note("a wider dtype", before, self._shown_wider)
                return
        assert undecided is not None
        try:
            raise undecided
        finally:
            del undecided  # or this frame and the error would hold each other, and the tensors

    def ask_wider(self, question: Callable[[Subject], bool]) -> bool | None:
        """The answer for the widest version. `None` if there is none."""
        __tracebackhide__ = True
        for dtype in wider_dtypes(self._subject):
            with suppress(Refused), ExitStack() as undo, refusing(CheckFailed):
                return question(self._wider(dtype, undo).subject)
        return None

    def clears(self, entry: Entry) -> bool:
        """Whether the widest version has autograd's slope on one side, within kinks' reach."""
        __tracebackhide__ = True
        (row, column), claimed = entry.cells[0], entry.analytical[0]

        def has_the_slope(wide: Subject) -> bool:
            steps = (_BETWEEN_KINKS, -_BETWEEN_KINKS)
            values = wide.around(wide.inputs.unit(column), steps)
            slopes = (
                float(e[row] - wide.value[row]) / s for e, s in zip(values, steps, strict=True)
            )
            return any(isclose(slope, claimed, rel_tol=GROSS) for slope in slopes)

        return bool(self.ask_wider(has_the_slope))

    def _by_dtype(
        self, dtype: torch.dtype, mode: Mode, columns: range, undo: ExitStack, is_all_torch: bool
    ) -> CheckFailed | None:
        """The wider version speaks for the function only as far as the two agree.

        Returns how they differ if that version is right, so that no other need be tried.
        """
        __tracebackhide__ = True
        name = f"its {mismatches.dtype_name(dtype)} version"
        twin = self._wider(dtype, undo)
        # Only a custom Function can hold code that the widening does not reach.
        is_opaque = dtype is torch.float64 and bool(twin.binding.functions)
        if is_coarser := is_opaque and rounds_unseen(twin.subject):
            raise Refused from ValueError("it takes float64, but computes with fewer digits")
        against = self._against(twin, None)
        if (found := against.outputs()) and found.why not in ("unresolved", "operators"):
            self._require_repeatable()
            if found.why == "wrong":
                raise mismatches.another_function(found, name)
            raise mismatches.mismatch_failure(found, self._subject, name)
        found = against.derivatives(mode, columns)
        differs = found is not None and found.why == "wrong"
        # A NaN where the wider version has a number is wrong, whatever that number is worth.
        if found is None or not differs or found.agreement.is_finite():
            try:
                self._require_right(twin, dtype, mode, columns, undo)
            except CheckFailed as error:
                if is_coarser is None and not is_all_torch and error.cause == "wrong_gradient":
                    raise Refused from ValueError("it may compute with fewer digits than float64")
                if found and differs and error.cause == "wrong_gradient":
                    raise mismatches.another_function(found, name) from error
                advice = " With reference=, none are needed." * (error.cause in UNDECIDED)
                error.text += f"\n  Found with finite differences of {name}.{advice}"
                raise
        return None if found is None else mismatches.mismatch_failure(found, self._subject, name)

    def _require_right(
        self, twin: Twin, dtype: torch.dtype, mode: Mode, columns: range, undo: ExitStack
    ) -> None:
        __tracebackhide__ = True

        def check(subject: Subject) -> None:
            __tracebackhide__ = True
            nondet_tol = self._settings.nondet_tol
            own = Reverse(subject, nondet_tol) if isinstance(mode, Reverse) else Forward(subject)
            with refusing(CheckFailed):
                self._shown_wider = self._by_differences(subject, own, columns).shown

        @cache
        def untied() -> Twin:
            return self._wider(dtype, undo, 1)

        def jumps() -> bool:
            return _jumps(mode, untied(), self._wider(dtype, undo, -1))

        # Half precision has so few numbers that ties are the rule in any random input.
        is_half = self._subject.dtype.itemsize <= 2
        if not (is_half and self._subject.inputs.size > _MANY and jumps()):
            try:
                return check(twin.subject)
            except CheckFailed as error:
                is_tied = is_half and (
                    error.cause == "kink" or (error.cause == "wrong_gradient" and jumps())
                )
                if not is_tied:
                    raise
        return check(untied().subject)

    def _wider(self, dtype: torch.dtype, undo: ExitStack, untied: int = 0) -> Twin:
        __tracebackhide__ = True
        return Twin(self._subject, self._subject.binding.func, dtype, undo, untied)

    def _against(self, twin: Twin, eager: Callable[[], Twin | None] | None) -> Against:
        return Against(self._subject, twin, eager, self._settings, self._tolerance)

    def _require_repeatable(self) -> None:
        __tracebackhide__ = True
        require_repeatable_values(self._subject, self._settings.nondet_tol, beyond_rounding=True)

    def _note(self, route: Route, before: int, shown: Shown) -> None:
        evaluations = self._subject.binding.evaluations - before
        self._verdicts.append(Verdict(shown, None, route, evaluations))


def _jumps(mode: Mode, first: Twin, second: Twin) -> bool:
    """Whether the derivative is another one on each side of the inputs."""
    __tracebackhide__ = True
    is_reverse = isinstance(mode, Reverse)
    space = first.subject.outputs if is_reverse else first.subject.inputs
    vector = Draws(space.device).vector(space.size)
    one, other = (
        each.pull(vector) if is_reverse else each.push(vector) for each in (first, second)
    )
    return largest(one - other) > _JUMP * largest(one)
