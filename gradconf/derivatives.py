"""Comparing a mode's derivatives with finite differences: the checks' way into the engine."""

from gradconf.config.fields import Settings
from gradconf.explain.messages import explain, too_large
from gradconf.failure import GradcheckError, failure
from gradconf.function.modes import Mode, Reverse, require_repeatable_values
from gradconf.function.once import once
from gradconf.function.subject import Subject
from gradconf.function.upstream import as_plain_call, torch_gradcheck
from gradconf.jacobian.comparison import Comparison, Limits
from gradconf.jacobian.modes import ByColumns, ByRows, Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import Tolerance
from gradconf.jacobian.vacuity import has_clear_entry
from gradconf.jacobian.verdict import Shown, Verdict
from gradconf.oracles.differences import Differences


class Derivatives:
    """One for each call, since both modes share their finite differences."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        self._subject = subject
        self._settings = settings
        self._chosen = settings.changes()
        self._tolerance = Tolerance(settings.atol, settings.rtol, "atol" not in self._chosen)
        self._limits = Limits(
            settings.max_jacobian_entries, settings.max_passes, settings.fast_mode
        )
        self._comparisons: dict[range, Comparison] = {}
        self._trusted: dict[range, ByRows | None] = {}
        self.verdicts: list[Verdict] = []

    def require_right(self, mode: Mode, columns: range) -> None:
        """Raise unless the derivatives with respect to these inputs are shown to be right."""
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
        jacobian = self._jacobian(mode, columns)
        verdict = self._comparison(columns).search(jacobian)
        if verdict is not None and verdict.shown is not Shown.NONLINEAR:
            self._raise_unless_passed(verdict, jacobian)

    def could_fail(self) -> bool:
        """Whether a gradient of zero would have been caught."""
        __tracebackhide__ = True
        return has_clear_entry(self._differences, self._tolerance, self._sizes)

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
            given = (self._differences, self._tolerance, self._sizes, columns, self._limits)
            self._comparisons[columns] = Comparison(*given)
        return self._comparisons[columns]

    @once
    def _differences(self) -> Differences:
        return Differences(self._subject, self._chosen.get("eps"))

    @once
    def _sizes(self) -> Sizes:
        return Sizes(self._differences, self._tolerance)
