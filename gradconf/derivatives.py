"""Comparing a mode's derivatives with finite differences: the checks' way into the engine."""

from gradconf.config.fields import Settings
from gradconf.function.modes import Mode
from gradconf.function.subject import Subject
from gradconf.numerics.comparison import Comparison
from gradconf.numerics.tolerance import Tolerance


class Derivatives:
    """One for each call, since both modes share their finite differences."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        self._subject = subject
        self._settings = settings
        chosen = frozenset(settings.changes().keys() & {"eps", "atol", "rtol"})
        self.tolerance = Tolerance(
            settings.eps, settings.atol, settings.rtol, settings.nondet_tol, subject.dtype, chosen
        )
        self._comparisons: dict[range, Comparison] = {}

    def require_right(self, mode: Mode, columns: range) -> None:
        """Raise unless the derivatives with respect to these inputs are shown to be right."""
        __tracebackhide__ = True
        if self._settings.use_probes:
            self._comparison(columns).verify(mode)
        elif columns:
            self._comparison(columns).verify_with_torch(mode)

    def search(self, mode: Mode, columns: range) -> None:
        """Raise if a wrong entry turns up. Returning proves nothing."""
        __tracebackhide__ = True
        self._comparison(columns).search(mode)

    def _comparison(self, columns: range) -> Comparison:
        if columns not in self._comparisons:
            limit, fast_mode = self._settings.max_jacobian_entries, self._settings.fast_mode
            comparison = Comparison(self._subject, self.tolerance, columns, limit, fast_mode)
            self._comparisons[columns] = comparison
        return self._comparisons[columns]
