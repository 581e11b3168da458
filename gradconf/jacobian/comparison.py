"""The plan: comparing a mode's Jacobian with finite differences, by the cheapest route."""

from math import inf
from typing import NamedTuple

import torch

from gradconf.function.once import once
from gradconf.function.space import largest
from gradconf.jacobian.bound import MOST_PROBES
from gradconf.jacobian.careful import CarefulProbes
from gradconf.jacobian.dense import Measurements
from gradconf.jacobian.groups import Groups
from gradconf.jacobian.judge import Judge
from gradconf.jacobian.linearity import try_in_pieces
from gradconf.jacobian.locate import Search
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.quick import Allowance, QuickProbes
from gradconf.jacobian.sizes import Sizes, beyond_rounding
from gradconf.jacobian.sweep import in_parts, sweep
from gradconf.jacobian.verdict import Entry, Route, Shown, Unresolved, Verdict, Work
from gradconf.oracles.differences import Differences
from gradconf.oracles.precision import TORCH_STEP

# Costs, in passes through the function.
_TWO_PROBES = 9
_ONE_PROBE = 3
_ONE_LADDER = 10
_ONE_SEARCH = 300  # ladders of steps and a search, which may well leave a sweep to do
_SHORT_SWEEP = 2**10  # about as much as three searches
_LONG_SWEEP = 2**14  # seconds for a small function; beyond it, a small measured noise is accepted
_MOST_ROWS = 0.9  # suit torch's step along a dense direction, if only kinks are in its way
_HEADROOM = 16  # by which a derivative inside a function commonly differs from that of the whole
_FEW_ROWS = 8  # whose whole rows are computed to weight the inputs


class Limits(NamedTuple):
    entries: int
    passes: int
    fast_mode: bool
    has_two_modes: bool  # which share their probes, at a cost in memory


class Comparison:
    """For one range of inputs. What it measures serves both modes."""

    def __init__(
        self,
        differences: Differences,
        sizes: Sizes,
        columns: range,
        limits: Limits,
    ) -> None:
        self._differences = differences
        self._subject = differences.subject
        self._tolerance = sizes.tolerance
        self._sizes = sizes
        self._columns = columns
        self._limits = limits

    def verify(self, jacobian: Jacobian) -> Verdict:
        __tracebackhide__ = True
        before = self._subject.binding.evaluations
        if verdict := self._unless_trivial():
            return verdict
        verdict = self._root_of(jacobian, self._decide(jacobian))
        if verdict.passed and self._differences.own.is_half and self._differences.eps is None:
            # Its noise is as large as a fault worth finding, so agreement means too little.
            verdict = verdict._replace(shown=Shown.IMPRECISE, detail=Unresolved(0, 0, inf))
        return verdict._replace(evaluations=self._subject.binding.evaluations - before)

    def search(self, jacobian: Jacobian) -> Verdict | None:
        """A failure, if dense probes lead to one. `None` proves nothing."""
        __tracebackhide__ = True
        if verdict := self._unless_trivial():
            return None if verdict.passed else verdict
        probes = self._careful(jacobian)
        probes.prove(insist=False)
        probes.judge_the_noise()
        if probes.problem is not None:
            return self._root_of(jacobian, probes.problem)
        # An infinity leaves NaN in the gradient even of a zero, and that is no bug.
        if (left_out := self._differences.left_out) is not None:
            return Verdict(Shown.NOT_FINITE, int(left_out.nonzero()[0]))
        return Verdict(Shown.IMPRECISE, Unresolved(0, 0, inf)) if self._is_out_of_range() else None

    def work(self, jacobian: Jacobian) -> Work:
        """What the full Jacobian would take."""
        differences, width = self._differences, len(self._columns)
        passes = width * (2 if differences.has_one_step else _ONE_LADDER) + len(
            jacobian.span(self._columns)
        )
        return Work(width * self._subject.outputs.size, passes)

    def affords(self, work: Work) -> bool:
        return work.entries <= self._limits.entries and work.passes <= self._limits.passes

    def _unless_trivial(self) -> Verdict | None:
        value, left_out = self._subject.value, self._differences.left_out
        if not len(self._columns) * len(value):
            return Verdict(Shown.PROVEN, route="no entries")
        if not self._differences.magnitude < inf and value.isnan().any():
            return Verdict(Shown.NOT_FINITE, int(value.isnan().nonzero()[0]))
        if left_out is not None and (row := self._differences.infinite_by_accident()) is not None:
            return Verdict(Shown.NOT_FINITE, row)
        return None

    def _may_sweep(self, jacobian: Jacobian, up_to: float = inf) -> bool:
        work = self.work(jacobian)
        up_to = min(up_to, _SHORT_SWEEP if self._limits.fast_mode else inf)
        return self.affords(work) and work.passes <= up_to

    def _decide(self, jacobian: Jacobian) -> Verdict:
        __tracebackhide__ = True
        differences = self._differences
        if differences.own.is_double and not self._may_sweep(jacobian, _TWO_PROBES):
            if route := self._proven_quickly(jacobian):
                verdict = Verdict(Shown.PROVEN, route=route)
                is_linear = route == "probes" and self._quick.is_linear
                return verdict if is_linear else self._if_linear(jacobian, verdict)
        elif not differences.own.is_double:
            differences.look_for_casts()
        if differences.has_one_step and self._may_sweep(jacobian, _ONE_SEARCH):
            return self._sweep(jacobian)
        return self._decide_carefully(jacobian)

    def _proven_quickly(self, jacobian: Jacobian) -> Route | None:
        __tracebackhide__ = True
        budget = MOST_PROBES
        if self._may_sweep(jacobian):  # spend no more than half of what the sweep would take
            budget = min(budget, max(3, self.work(jacobian).passes // (2 * _ONE_PROBE)))
        if self._quick.prove(jacobian, budget, keeps=self._limits.has_two_modes):
            return "probes"
        if (
            self._may_sweep(jacobian, _ONE_SEARCH)
            or (allowance := self._allowance(jacobian)) is None
        ):
            return None
        again = self._quick.within(allowance)
        return "probes within the tolerance" if again.prove(jacobian, budget) else None

    def _allowance(self, jacobian: Jacobian) -> Allowance | None:
        """What `rtol` leaves room for: a common factor, and with few outputs each entry's own."""
        __tracebackhide__ = True
        fit, rtol = self._quick.best_fit(), self._tolerance.rtol
        if fit is None or self._differences.inner is not None:
            return None
        gain, units = fit
        if not abs(gain - 1) < min(rtol, 1 / 2):
            return None
        weights, by_rows, height = None, jacobian.by_rows(), self._subject.outputs.size
        if by_rows is not None and height <= _FEW_ROWS and units.least:
            least = torch.stack([by_rows.row(row).abs_() for row in range(height)]).amin(0)
            spare = (rtol - abs(gain - 1)) / (1 + rtol) * least / units.least
            weights = spare.add_(1).log2_().floor_().neg_().exp2_()  # powers of two, to add exactly
        return Allowance(units, gain, weights)

    def _decide_carefully(self, jacobian: Jacobian) -> Verdict:
        __tracebackhide__ = True
        probes, owes_a_sweep = self._careful(jacobian), self._owes_a_sweep(jacobian)
        if probes.prove(insist=owes_a_sweep and self._differences.precision.is_double):
            return self._if_linear(jacobian, Verdict(Shown.PROVEN, route="ladders of steps"))
        if probes.problem is not None and probes.problem.is_bug:
            return probes.problem._replace(route="ladders of steps")
        if owes_a_sweep:
            return self._sweep(jacobian)

        verdict = self._within_noise(jacobian, probes)
        if verdict.is_bug:
            return verdict
        is_faint = not any(self._measurements.slopes) and not (
            beyond_rounding(self._differences, probes.errors).any()
        )
        if verdict.shown is Shown.IMPRECISE and is_faint:
            return self._if_linear(jacobian, verdict)  # no entry is clearer than all together
        # Single entries may be resolved where dense directions are not, as between kinks.
        worth = inf if probes.unexplained or verdict.shown is Shown.TOO_LARGE else _LONG_SWEEP
        if (probes.unresolved or not verdict.passed) and self._may_sweep(jacobian, worth):
            swept = self._sweep(jacobian)
            if swept.shown is not Shown.IMPRECISE or not verdict.passed:
                return swept
        return self._if_linear(jacobian, verdict)

    def _owes_a_sweep(self, jacobian: Jacobian) -> bool:
        """Noise excuses nothing while torch's own test would soon decide, or a tight tolerance."""
        __tracebackhide__ = True
        differences, tolerance = self._differences, self._tolerance
        if not (differences.own.is_double or tolerance.is_tight):
            return False
        if self._may_sweep(jacobian, _SHORT_SWEEP):
            return True
        if not self._may_sweep(jacobian, _LONG_SWEEP):
            return False
        if tolerance.is_tight or not differences.precision.is_double:
            return tolerance.is_tight
        line, (slope, _) = self._measurements.get(next(self._measurements.turns()), 0, None)
        step = (differences.eps or TORCH_STEP) / largest(line.direction)
        distance = (differences.slope(line.direction, (1, -1), step) - slope).abs_()
        return float((distance <= tolerance.torchs(slope.abs())).double().mean()) >= _MOST_ROWS

    def _within_noise(self, jacobian: Jacobian, probes: CarefulProbes) -> Verdict:
        """What can be said without the full Jacobian, once the miss bound is out of reach."""
        __tracebackhide__ = True
        differences, fast_mode = self._differences, self._limits.fast_mode
        groups = Groups(jacobian, probes, self._columns)
        faint = None if probes.is_sharp else groups.examine()
        probes.judge_the_noise()
        problem = probes.problem
        # Where single rows stay under the noise, each input's gradient as a whole may not.
        accepts_wholes = fast_mode or not (differences.own.is_double or self._tolerance.is_tight)
        if problem is not None and problem.shown is not Shown.IMPRECISE:
            verdict = problem
        elif (
            faint is not None
            and not probes.unexplained
            and (probes.unresolved or not differences.precision.is_double)
        ):
            verdict = problem or Verdict(Shown.IMPRECISE, faint)
        elif probes.unresolved and differences.precision.is_half and not probes.unexplained:
            verdict = Verdict(Shown.IMPRECISE, Unresolved(0, 0, inf))  # a whole entry could hide
        elif probes.unexplained or (probes.unresolved and not accepts_wholes):
            too_large = Verdict(Shown.TOO_LARGE, self.work(jacobian))
            verdict = problem or (Verdict(Shown.IMPRECISE) if fast_mode else too_large)
        else:
            verdict = Verdict(Shown.WITHIN_NOISE)
        return verdict._replace(
            route="groups of inputs" if groups.were_moved else "ladders of steps"
        )

    def _sweep(self, jacobian: Jacobian) -> Verdict:
        __tracebackhide__ = True
        judge, verdict = Judge(jacobian, self._sizes), None
        if self._differences.precision.is_double and self.work(jacobian).passes > _SHORT_SWEEP:
            verdict = in_parts(jacobian, self._tolerance, judge, self._columns)
        if verdict is None:
            verdict = sweep(jacobian, self._sizes, judge, self._columns)
            verdict = verdict._replace(route="the full Jacobian")
        return verdict if verdict.is_bug else self._if_linear(jacobian, verdict)

    def _if_linear(self, jacobian: Jacobian, verdict: Verdict) -> Verdict:
        __tracebackhide__ = True
        found = try_in_pieces(jacobian, self._sizes, self._columns)
        return found._replace(route=verdict.route) if found else verdict

    def _root_of(self, jacobian: Jacobian, verdict: Verdict) -> Verdict:
        """An infinite slope or value spreads NaN over entries that are not at fault."""
        __tracebackhide__ = True
        entry = verdict.detail
        if verdict.is_bug and self._is_out_of_range():
            detail = entry if isinstance(entry, Entry) else Unresolved(0, 0, inf)
            return verdict._replace(shown=Shown.IMPRECISE, detail=detail)
        if not verdict.is_bug or not isinstance(entry, Entry):
            return verdict
        if all(abs(each) < inf for each in entry.analytical):
            return verdict
        if (left_out := self._differences.left_out) is not None:
            return verdict._replace(shown=Shown.NOT_FINITE, detail=int(left_out.nonzero()[0]))
        search = Search(jacobian, self._sizes)
        for one_sided in self._measurements.turns():
            line, estimate = self._measurements.get(one_sided, 0, None)
            found = search.at_noise(int(estimate.error.argmax()), line)
            if found is not None and found.shown is Shown.KINK:
                return found._replace(route=verdict.route)
        return verdict

    def _is_out_of_range(self) -> bool:
        """Whether derivatives underflow or overflow on their way through a float16 term."""
        __tracebackhide__ = True
        if self._differences.inner is None:
            return False
        limits, size = torch.finfo(self._differences.precision.dtype), self._sizes.largest()
        size = size or self._differences.magnitude  # where rounding leaves no slope clear
        return not limits.tiny * _HEADROOM < (size or 1) < limits.max / _HEADROOM

    def _careful(self, jacobian: Jacobian) -> CarefulProbes:
        search = Search(jacobian, self._sizes)
        by_norm = self._limits.fast_mode or not self._differences.own.is_double
        by_norm = by_norm and not self._may_sweep(jacobian, _SHORT_SWEEP)
        given = (jacobian, self._tolerance, search, self._measurements, self._columns)
        return CarefulProbes(*given, by_norm=by_norm)

    @once
    def _quick(self) -> QuickProbes:
        return QuickProbes(self._differences, self._tolerance, self._columns)

    @once
    def _measurements(self) -> Measurements:
        self._differences.look_for_casts()
        has_kinks = self._differences.precision.is_double and self._quick.met_kinks
        return Measurements(self._differences, self._sizes, self._columns, has_kinks)
