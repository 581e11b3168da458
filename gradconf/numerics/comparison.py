"""Comparing a mode's Jacobian with finite differences, by the cheapest way that decides."""

from functools import cached_property

from gradconf.failure import CheckFailed, GradcheckError, failure
from gradconf.function.modes import Mode, Reverse, require_repeatable_values
from gradconf.function.subject import Subject
from gradconf.function.upstream import as_plain_call, torch_gradcheck
from gradconf.numerics.careful import CarefulProber
from gradconf.numerics.diagnosis import require_finite_values
from gradconf.numerics.probes import MOST_PROBES, Prober
from gradconf.numerics.search import Search
from gradconf.numerics.sweep import sweep
from gradconf.numerics.tolerance import Tolerance

# Costs, in passes through the function.
_PROBES = 9
_CAREFUL = 100
_LONG_SWEEP = 2**14  # beyond this, agreement within a small measured noise is accepted


class Comparison:
    """For one range of inputs. `limit` is the most entries that may be built."""

    def __init__(
        self, subject: Subject, tolerance: Tolerance, columns: range, limit: int, fast_mode: bool
    ) -> None:
        self._subject = subject
        self._tolerance = tolerance
        self._columns = columns
        self._limit = limit
        self._fast_mode = fast_mode
        self._entries = len(columns) * subject.outputs.size
        self._may_sweep = self._entries <= limit and not fast_mode

    def verify(self, mode: Mode) -> None:
        __tracebackhide__ = True
        if not self._entries:
            return
        require_finite_values(self._subject)
        try:
            if not self._decided_by_probes(mode):
                self._require_room()
                sweep(mode, self._tolerance, self._columns)
            elif not isinstance(mode, Reverse):
                self._search(mode).spot_check()
        except CheckFailed as error:
            raise self._search(mode).root_of(error) from None

    def search(self, mode: Mode) -> None:
        """Fail with an entry if probes lead to one. Returning proves nothing."""
        __tracebackhide__ = True
        if self._entries:
            require_finite_values(self._subject)
            try:
                self._search(mode).confirm(self._careful.examine(mode))
            except CheckFailed as error:
                raise self._search(mode).root_of(error) from None

    def verify_with_torch(self, mode: Mode) -> None:
        """Let torch give the verdict. Only the explanation of a failure is ours."""
        __tracebackhide__ = True
        if not self._fast_mode:
            self._require_room()
        tolerance, forward = self._tolerance, not isinstance(mode, Reverse)
        try:
            torch_gradcheck(
                *as_plain_call(self._subject, self._columns),
                eps=tolerance.eps,
                atol=tolerance.atol,
                rtol=tolerance.rtol,
                nondet_tol=tolerance.nondet_tol,
                check_undefined_grad=False,
                check_forward_ad=forward,
                check_backward_ad=not forward,
                fast_mode=self._fast_mode,
                masked=self._subject.binding.masked,
            )
        except GradcheckError as error:
            self.verify(mode)
            raise failure(
                "precision",
                f"torch's comparison fails at eps={tolerance.eps:g}, but other steps agree",
                str(error).partition("\n")[0],
                "Change eps, or set use_probes=True to have the step chosen for you.",
            ) from None

    def _require_room(self) -> None:
        __tracebackhide__ = True
        if self._entries > self._limit:
            require_repeatable_values(self._subject, self._tolerance.nondet_tol)
            raise failure(
                "too_large",
                f"undecided without the full Jacobian, which has {self._entries:,} entries",
                f"The limit is max_jacobian_entries={self._limit:,}.",
                "Use smaller inputs, raise the limit, or set fast_mode=True for a weaker verdict.",
            )

    def _decided_by_probes(self, mode: Mode) -> bool:
        __tracebackhide__ = True
        tolerance, may_sweep = self._tolerance, self._may_sweep
        width, height = len(self._columns), self._subject.outputs.size
        cost = width * (20 if tolerance.free_step else 2)
        cost += 2 * height if isinstance(mode, Reverse) else width
        if may_sweep and (cost <= _PROBES or tolerance.is_half):
            return False
        budget = min(MOST_PROBES, max(3, cost // 6)) if may_sweep else MOST_PROBES
        if not tolerance.free_step and self._prober.passes(mode, budget):
            return True
        if may_sweep and cost <= _CAREFUL * (1 if tolerance.free_step else 3):  # it may well fail
            return False
        return self._decided_carefully(mode, cost)

    def _decided_carefully(self, mode: Mode, cost: int) -> bool:
        __tracebackhide__ = True
        tolerance, may_sweep = self._tolerance, self._may_sweep
        accepts_noise = tolerance.follows_noise or not may_sweep or cost > _LONG_SWEEP
        finding = self._careful.examine(mode, insist=not accepts_noise and cost > 4 * _CAREFUL)
        if finding.proven:
            return True
        search = self._search(mode)
        search.confirm(finding)
        if not accepts_noise:
            return False
        if finding.differing:
            search.confirm(finding := self._careful.examine(mode, lenient=True))
        if finding.within_noise:
            search.check_zeros()
            return True
        if self._fast_mode and not self._careful.agrees_in_norm(mode):
            require_repeatable_values(self._subject, tolerance.nondet_tol)
            raise failure(
                "precision",
                "probes differ from finite differences, but no wrong entry could be confirmed",
                "Set fast_mode=False to decide with the full Jacobian.",
            )
        return self._fast_mode

    def _search(self, mode: Mode) -> Search:
        return Search(mode, self._tolerance, self._columns, self._careful)

    @cached_property
    def _prober(self) -> Prober:
        return Prober(self._subject, self._tolerance, self._columns)

    @cached_property
    def _careful(self) -> CarefulProber:
        return CarefulProber(self._subject, self._tolerance, self._columns)
