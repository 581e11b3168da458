"""Comparing a mode's derivatives with their oracle: the checks' way into the engine."""

from collections.abc import Callable
from math import inf
from typing import Any

from gradconf.config.fields import Settings
from gradconf.explain.messages import explain, too_large
from gradconf.failure import UNDECIDED, WRONG, CheckFailed, CheckOverflowed, GradcheckError, failure
from gradconf.function.attempts import attempt
from gradconf.function.modes import Mode, Reverse, require_repeatable_values
from gradconf.function.noise import gradient_noise
from gradconf.function.once import once
from gradconf.function.space import CPU, largest
from gradconf.function.subject import Subject
from gradconf.function.upstream import as_plain_call, torch_gradcheck
from gradconf.jacobian.columns import ByColumns
from gradconf.jacobian.comparison import Comparison, Limits
from gradconf.jacobian.modes import ByRows, Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import GROSS, Tolerance
from gradconf.jacobian.vacuity import has_clear_entry
from gradconf.jacobian.verdict import Entry, Shown, Verdict
from gradconf.oracles.differences import Differences
from gradconf.oracles.reference import Reference, has_gradient
from gradconf.oracles.room import Room
from gradconf.twins import Twins

Oracle = Callable[[Mode, range], None]  # raises unless it finds the derivatives right
_GROSS_ENTRY = 0.05  # the error that float32's own differences are meant to rule out


class Derivatives:
    """One for each call, since both modes share their finite differences."""

    def __init__(
        self, subject: Subject, settings: Settings, reference: Callable[..., Any] | None = None
    ) -> None:
        self.reference = None if reference is None else Reference(subject, reference)
        self._subject = subject
        self._settings = settings
        self._chosen = settings.changes()
        self._tolerance = Tolerance(settings.atol, settings.rtol, "atol" not in self._chosen)
        self._limits = Limits(
            settings.max_jacobian_entries,
            settings.max_passes,
            settings.fast_mode,
            settings.check_forward_ad and settings.check_backward_ad,
        )
        self._comparisons: dict[range, Comparison] = {}
        self._trusted: dict[range, ByRows | None] = {}
        self._was_widened = False
        self.verdicts: list[Verdict] = []

    def require_right(self, mode: Mode, columns: range) -> None:
        """Raise unless the derivatives with respect to these inputs are shown to be right."""
        __tracebackhide__ = True
        if self.reference and self._twins.by_reference(self.reference, mode, columns):
            return
        if columns and self._widens_cheaply:
            self._double_first(mode, columns)
        else:
            self._ask_each(self._oracles(columns), mode, columns)

    def _double_first(self, mode: Mode, columns: range) -> None:
        """For float32 that is sharper, and a third of the work. A failure there must be gross."""
        __tracebackhide__ = True
        known = len(self.verdicts)
        try:
            return self._by_wider_dtype(mode, columns)
        except CheckFailed as error:
            in_double = error
        del self.verdicts[known:]
        # A second attempt in float64 can only help if the first one came to a verdict.
        oracles = self._oracles(columns)[: 1 if in_double.cause in UNDECIDED else None]
        try:
            self._ask_each(oracles, mode, columns)
        except CheckFailed as error:
            entry = self.verdicts[-1].detail if self.verdicts[known:] else None
            is_doubted = (in_double.cause, error.cause) == ("kink", "wrong_gradient")
            if is_doubted and isinstance(entry, Entry) and self._twins.clears(entry):
                raise in_double from None
            raise
        if in_double.cause == "wrong_gradient" and self._is_gross(in_double):
            self.verdicts[known:] = [Verdict(Shown.WRONG, route="a wider dtype")]
            raise in_double
        del in_double  # or this frame and the error would hold each other, and the tensors

    def _is_gross(self, error: CheckFailed) -> bool:
        """An iteration that suits float32 may miss float64's tolerance, but not by so much."""
        __tracebackhide__ = True
        given, true = error.analytical, error.numerical
        if given is None or true is None or error.region is not None:
            return False
        if given == 0:  # a path was dropped
            return True
        subject = self._subject
        output, input = (
            [part.path for part in space.parts].index(path or "")
            for space, path in ((subject.outputs, error.output), (subject.inputs, error.input))
        )
        return abs(given - true) > _GROSS_ENTRY * max(
            abs(true), self._sizes.of(output, input).typical
        )

    def _ask_each(self, oracles: list[Oracle], mode: Mode, columns: range) -> None:
        __tracebackhide__ = True
        known, undecided = len(self.verdicts), None
        for oracle in oracles:
            tried = self.verdicts[known:]
            try:
                oracle(mode, columns)
            except CheckFailed as error:
                is_wider = oracle != self._by_differences
                if error.cause not in UNDECIDED:
                    if undecided is None or not is_wider or not self._may_be_a_residue(tried):
                        raise
                elif undecided is None or not is_wider:  # the function itself says the most
                    undecided = error
            else:
                del self.verdicts[known:-1]
                return
        assert undecided is not None
        raise undecided

    @once
    def _widens_cheaply(self) -> bool:
        """Compiled code may misread float64 or be compiled anew, and devices are slow in it."""
        __tracebackhide__ = True
        subject = self._subject
        if not self._may_widen or self._is_coarse or self._differences.left_torch:
            return False
        is_compiled = any("Compiled" in each.__name__ for each in subject.binding.functions)
        return not is_compiled and all(part.device == CPU for part in subject.inputs.parts)

    def _oracles(self, columns: range) -> list[Oracle]:
        """Each is asked only if those before it decide nothing."""
        __tracebackhide__ = True
        if not (columns and self._may_widen):
            return [self._by_differences]
        if "eps" in self._chosen or not self._is_coarse:
            return [self._by_differences, self._by_wider_dtype]
        if self._differences.own.is_half:
            return [self._by_wider_dtype]
        return [self._by_wider_dtype, self._by_differences]  # a cast may touch only a faint term

    def _by_wider_dtype(self, mode: Mode, columns: range) -> None:
        __tracebackhide__ = True
        self._twins.by_wider_dtype(mode, columns, is_all_torch=self._widens_cheaply)
        self._was_widened = True

    def _may_be_a_residue(self, tried: list[Verdict]) -> bool:
        """Where terms cancel, float32 leaves a residue in the gradient that float64 does not."""
        __tracebackhide__ = True
        if any(each.shown is Shown.DISPUTED for each in tried):
            return True
        return attempt(self._has_gross_rounding) is True or bool(
            self._twins.ask_wider(
                lambda wide: Derivatives(wide, self._settings)._sizes.has_a_still_output()
            )
        )

    def _has_gross_rounding(self) -> bool:
        __tracebackhide__ = True
        subject = self._subject
        reverse = Reverse(subject, self._settings.nondet_tol)
        cotangents, (_, gradient) = dict(enumerate(reverse.cotangents())), reverse.first
        noise = gradient_noise(subject, cotangents, gradient, subject.dtype)
        return largest(noise) > GROSS * largest(gradient)

    def _by_differences(self, mode: Mode, columns: range) -> None:
        __tracebackhide__ = True
        jacobian, comparison = self._jacobian(mode, columns), self._comparison(columns)
        if self._settings.use_probes or not columns:
            verdict = comparison.verify(jacobian)
        else:
            verdict = self._ask_torch(jacobian, columns)
        self.verdicts.append(verdict)
        self._raise_unless_passed(verdict, jacobian)
        self._trusted[columns] = jacobian.by_rows()

    def search(self, mode: Mode, columns: range) -> None:
        """Raise if a wrong entry turns up. Returning proves nothing."""
        __tracebackhide__ = True
        if self.reference is not None or self._differences.own.is_half:
            try:
                self.require_right(mode, columns)
            except CheckFailed as error:
                if error.cause in WRONG or self._is_infinite(error):
                    raise
            return
        jacobian = self._jacobian(mode, columns)
        verdict = self._comparison(columns).search(jacobian)
        if verdict is not None and verdict.shown is not Shown.NONLINEAR:
            self._raise_unless_passed(verdict, jacobian)

    def _is_infinite(self, error: CheckFailed) -> bool:
        """An infinite slope leaves a NaN even for a grad_output of zero, and that is no bug."""
        __tracebackhide__ = True
        if isinstance(error, CheckOverflowed):
            return True
        if largest(self._subject.value) < inf:
            return False
        return bool(self._twins.ask_wider(lambda wide: not largest(wide.value) < inf))

    def could_fail(self) -> bool:
        """Whether a gradient of zero would have been caught."""
        __tracebackhide__ = True
        if self.reference is not None:
            return self.reference.using(has_gradient)
        if self._was_widened or (self._may_widen and self._is_coarse):
            found = self._twins.ask_wider(
                lambda wide: Derivatives(wide, self._settings)._has_clear_entry()
            )
            if found is not None:
                return found
        return self._has_clear_entry()

    @property
    def room(self) -> Room:
        """How far the inputs may move."""
        return self._differences.room

    def _has_clear_entry(self) -> bool:
        __tracebackhide__ = True
        return has_clear_entry(self._differences, self._tolerance, self._sizes)

    @once
    def _may_widen(self) -> bool:
        """Rounding may not excuse what someone has asked of float32 by a step or a tolerance."""
        own = self._differences.own
        is_asked = "eps" in self._chosen or self._tolerance.is_tight
        return self._settings.use_probes and not own.is_double and (own.is_half or not is_asked)

    @once
    def _is_coarse(self) -> bool:
        """Whether the function computes in half precision, if only inside."""
        __tracebackhide__ = True
        if not self._differences.own.is_half:
            self._differences.look_for_casts()
        return self._differences.precision.is_half

    @once
    def _twins(self) -> Twins:
        settings = self._settings  # a closure over `self` would make a cycle that holds tensors

        def by_differences(subject: Subject, mode: Mode, columns: range) -> Verdict:
            __tracebackhide__ = True
            (wide := Derivatives(subject, settings))._by_differences(mode, columns)
            return wide.verdicts[-1]

        return Twins(self._subject, settings, self._tolerance, by_differences, self.verdicts)

    def _raise_unless_passed(self, verdict: Verdict, jacobian: Jacobian) -> None:
        __tracebackhide__ = True
        if verdict.passed:
            return
        if not verdict.is_bug:  # a function that differs from itself looks noisy or broken
            require_repeatable_values(self._subject, self._settings.nondet_tol)
        raise explain(verdict, jacobian, self._tolerance, self._limits)

    def _ask_torch(self, jacobian: Jacobian, columns: range) -> Verdict:
        """Let torch give the verdict. Only the explanation of a failure is ours."""
        __tracebackhide__ = True
        settings, comparison = self._settings, self._comparison(columns)
        if not settings.fast_mode and not comparison.affords(work := comparison.work(jacobian)):
            raise too_large(work, self._limits)
        before = self._subject.binding.evaluations
        try:
            torch_gradcheck(
                *as_plain_call(self._subject, columns),
                eps=settings.eps,
                atol=settings.atol,
                rtol=settings.rtol,
                nondet_tol=settings.nondet_tol,
                check_undefined_grad=False,
                check_forward_ad=jacobian.side == "output",
                check_backward_ad=jacobian.side == "input",
                fast_mode=settings.fast_mode,
                masked=self._subject.binding.masked,
            )
        except GradcheckError as error:
            self._raise_unless_passed(comparison.verify(jacobian), jacobian)
            raise failure(
                "precision",
                f"torch's comparison fails at eps={settings.eps:g}, but other steps agree",
                str(error).partition("\n")[0],
                "Change eps, or set use_probes=True to have the step chosen for you.",
            ) from None
        evaluations = self._subject.binding.evaluations - before
        return Verdict(Shown.PROVEN, None, "torch's checker", evaluations)

    def _jacobian(self, mode: Mode, columns: range) -> Jacobian:
        if isinstance(mode, Reverse):
            return ByRows(mode, self._differences)
        return ByColumns(mode, self._differences, self._trusted.get(columns))

    def _comparison(self, columns: range) -> Comparison:
        if columns not in self._comparisons:
            given = (self._differences, self._sizes, columns, self._limits)
            self._comparisons[columns] = Comparison(*given)
        return self._comparisons[columns]

    @once
    def _differences(self) -> Differences:
        return Differences(self._subject, self._chosen.get("eps"))

    @once
    def _sizes(self) -> Sizes:
        return Sizes(self._differences, self._tolerance)
