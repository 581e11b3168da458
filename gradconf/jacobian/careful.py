"""Probes for noisy functions: each row gets its own step, and is held to its own noise."""

from math import inf, sqrt

import torch
from torch import Tensor

from gradconf.function.draws import CLEAR, Draws, density
from gradconf.jacobian.bound import Evidence, Odds
from gradconf.jacobian.dense import ROUNDS, Measurements
from gradconf.jacobian.locate import Search
from gradconf.jacobian.modes import SUSPECT, Jacobian, Probe, Residual
from gradconf.jacobian.sizes import value_of
from gradconf.jacobian.tolerance import FAINT, REORDERED, RESOLVED, Size, Tolerance, typical_entry
from gradconf.jacobian.verdict import Shown, Verdict
from gradconf.oracles.differences import for_rows
from gradconf.oracles.line import Line
from gradconf.oracles.precision import MARGIN
from gradconf.oracles.stencils import Estimate

_MOST_ROUNDS = 16
_PROMISING = 0.1  # a mean chance at which the bound is met within the most rounds
_MOST_SEARCHES = 3  # that find nothing. Each takes some hundred evaluations.
_NEGLIGIBLE = 1 / 64  # of a fault: a smaller residual is not worth a search
_SHARP = 1 / 16  # of a fault; a lone wrong entry leaves a residual of 1/4 or more
# Backward passes often borrow a float32 constant or series. No step reveals that error.
_APPROXIMATION = torch.finfo(torch.float32).eps
_LOUD_ROW = 4  # a dense slope adds up many entries, so only this part of it earns rtol


class CarefulProbes:
    """One mode against the measurements. `by_norm` applies the tolerance to groups of rows."""

    def __init__(
        self,
        jacobian: Jacobian,
        tolerance: Tolerance,
        search: Search,
        measurements: Measurements,
        columns: range,
        *,
        by_norm: bool,
    ) -> None:
        self._jacobian = jacobian
        self._differences = jacobian.differences
        self._tolerance = tolerance
        self._search = search
        self.measurements = measurements
        self._columns = columns
        self._by_norm = by_norm
        self._draws = Draws(jacobian.subject.inputs.device, stream=8)
        self._searches = 0
        self.problem: Verdict | None = None  # the worst that a judged entry has shown
        self.unexplained = False  # a residual stands clear of its noise, yet no entry is wrong
        self._unresolved = jacobian.subject.outputs.zeros().bool()
        self.is_sharp = self._differences.precision.is_double  # no lone wrong entry could hide
        self._noisiest: tuple[int, Line] | None = None
        # For each row, the least in the worse turn.
        self.errors = jacobian.subject.outputs.zeros(1).expand(len(self._unresolved))

    @property
    def found_a_bug(self) -> bool:
        return self.problem is not None and self.problem.is_bug

    @property
    def unresolved(self) -> bool:
        """Whether a row stays under a noise that is not faint beside its own steepest slope."""
        return bool((self._unresolved & (self.errors > FAINT * self.measurements.steepest)).any())

    def prove(self, *, insist: bool) -> bool:
        """Whether the miss bound is met. `insist` goes on while it is in reach."""
        __tracebackhide__ = True
        proven = True
        for one_sided in self.measurements.turns():
            proven &= self._turn(one_sided, insist and proven)
            if self.found_a_bug:
                return False
        return proven

    def search_again(self) -> None:
        """Where dense directions led nowhere, one along the gradient may confirm a fault."""
        self._searches = min(self._searches, 1)

    def judge_the_noise(self) -> None:
        __tracebackhide__ = True
        if self._noisiest is not None and not self.found_a_bug:
            self._note(self._search.at_noise(*self._noisiest))

    def compare(
        self, line: Line, estimate: Estimate, usable: Tensor, weights: Tensor | None = None
    ) -> float:
        """The largest residual, in units of a fault. Rows that had to be judged leave `usable`."""
        __tracebackhide__ = True
        probe, worst = self._probe(line, estimate, weights), 0.0
        while usable.any():
            for residual in self._jacobian.residuals(probe, usable):
                worst = max(worst, residual.size)
                if not _is_noise(residual):
                    row = self._follow(line, probe, residual)
                    if self.found_a_bug or (self.unexplained and row is None):
                        return inf
                    if row is not None:
                        usable[row], worst = False, inf
                        break
            else:
                break
        return worst

    def _units(self) -> list[float]:
        differences, subject = self._differences, self._jacobian.subject
        units = []
        for output, part in enumerate(subject.outputs.parts):
            size = self._size(output)
            norm = size.typical * sqrt(part.size)
            size = size._replace(typical=typical_entry(norm, part.size, len(self._columns)))
            atol = self._tolerance.atol_for(size, differences.own.roundoff)
            if not differences.precision.is_double:
                atol = RESOLVED * min(size.typical, 1) or atol  # else loud rows would drown faint
                atol = min(atol, self._tolerance.atol or atol) if self._tolerance.is_tight else atol
            elif self._tolerance.follows_scale and size.typical:
                atol = min(atol, self._tolerance.atol * size.typical)
            units.append(subject.smallest_fault(atol) or torch.finfo(torch.float32).tiny)
        return units

    def _turn(self, one_sided: bool, insist: bool) -> bool:
        __tracebackhide__ = True
        evidence, odds = Evidence("ladders of steps"), Odds(density(CLEAR))
        chances: list[float] = []
        least = self.errors.new_full((1,), inf).expand_as(self.errors)
        unseen, disputed, is_idle = least == inf, least < inf, False
        for number in range(_MOST_ROUNDS):
            promising = insist and sum(chances) <= _PROMISING * len(chances)
            everything = number < ROUNDS or promising
            if not everything and (is_idle or not unseen.any()):
                break
            line, estimate = self.measurements.get(
                one_sided, number, None if everything else unseen
            )
            usable = self._resolved(estimate)
            is_whole = bool(usable.all())
            disputed |= usable  # until they are seen to agree
            worst = self.compare(line, estimate, usable)
            if self.found_a_bug or self.unexplained:
                self.is_sharp = False
                return False
            is_idle = not (unseen & usable).any()
            unseen &= ~usable
            least = least.minimum(estimate.error)
            chances.append(odds.chance(worst * (1 + one_sided)) if is_whole else 1.0)
            evidence.add(chances[-1])
            self.is_sharp &= number >= ROUNDS or (is_whole and worst <= _SHARP)
            if evidence.is_enough and self._differences.precision.is_double:
                return True
        if (unseen & disputed).any():
            self.unexplained = True
        elif unseen.any():
            self._last_look(one_sided, unseen, least)
        self.errors = self.errors.maximum(least)
        return False

    def _last_look(self, one_sided: bool, unseen: Tensor, least: Tensor) -> None:
        """At rows that no direction has resolved. Updates their `least` errors."""
        __tracebackhide__ = True
        rounds = [self.measurements.get(one_sided, number, None) for number in range(ROUNDS)]
        line, before = rounds[0][0], self.unexplained
        self._noisiest = self._noisiest or (int(least.masked_fill(~unseen, -1).argmax()), line)
        # Noise that keeps a row from passing may still let a gross fault show.
        for each, estimate in rounds:
            if not self.found_a_bug:
                self.compare(each, estimate, unseen & (estimate.error < inf))
        self.unexplained = before  # their errors may be too rough to hold a residual against them
        if not one_sided and not self.found_a_bug:
            estimate = self.measurements.clean_side(line, unseen)
            usable = self._resolved(estimate)
            if (usable == unseen).all() and self._agree(line, estimate, usable):
                torch.minimum(least, estimate.error, out=least)
                return
        self._unresolved |= unseen

    def _agree(self, line: Line, estimate: Estimate, usable: Tensor) -> bool:
        __tracebackhide__ = True
        residuals = self._jacobian.residuals(self._probe(line, estimate, None), usable)
        return all(map(_is_noise, residuals))

    def _probe(self, line: Line, estimate: Estimate, weights: Tensor | None) -> Probe:
        outputs = self._jacobian.subject.outputs
        rounding = REORDERED * self._differences.precision.roundoff * self._row_sizes(estimate)
        estimate = Estimate(estimate.slope, estimate.error + rounding)
        weights = self._draws.vector(outputs.size) if weights is None else weights
        units = self._units()
        return Probe(line.direction, estimate, for_rows(outputs, units), min(units), weights)

    def _row_sizes(self, estimate: Estimate) -> Tensor:
        """Along one direction a row's terms may cancel by chance."""
        return estimate.slope.abs().maximum(self.measurements.steepest)

    def _size(self, output: int) -> Size:
        slope = self.measurements.slopes[output]
        return Size(slope, slope, value_of(self._differences, output))

    def _resolved(self, estimate: Estimate) -> Tensor:
        """The rows whose error is small enough for agreement to mean something."""
        differences, outputs = self._differences, self._jacobian.subject.outputs
        magnitude = estimate.slope.abs() / _LOUD_ROW
        blurs = [
            self._tolerance.blur(outputs.of(part, magnitude), self._size(output), differences)
            for output, part in enumerate(outputs.parts)
        ]
        blur = torch.cat(blurs)
        if differences.precision.is_double:
            return MARGIN * estimate.error <= blur
        if self._tolerance.is_tight:
            return estimate.error <= blur
        return estimate.error <= blur.maximum(RESOLVED * estimate.slope.abs())

    def _follow(self, line: Line, probe: Probe, residual: Residual) -> int | None:
        """Search a residual. Returns a row that is not wrong, if the others must be tried again."""
        __tracebackhide__ = True
        is_tolerable = residual.size <= SUSPECT * (
            residual.noise + self._room(probe, residual.rows)
        )
        if self._searches >= (1 if is_tolerable else _MOST_SEARCHES):
            self.unexplained |= not is_tolerable
            return None
        self._searches += 1
        if not is_tolerable and (found := self._search.by_guessing(probe, residual.rows, line)):
            self._note(found)
            return None
        row = self._search.row_of(probe, residual.rows)
        if isinstance(row, Verdict):
            self._note(row)
            return None
        self._note(found := self._search.in_row(row, line, *map(float, probe.estimate.of(row))))
        must_tell = not is_tolerable or (self._by_norm and self._differences.own.is_double)
        if must_tell and found is not None and found.shown is Shown.IMPRECISE:
            self.unexplained = True  # an entry that cannot be judged does not explain it
        return None if is_tolerable else row

    def _room(self, probe: Probe, rows: Tensor) -> float:
        """The residual that a right gradient may leave in these rows, beyond their noise."""
        share = _APPROXIMATION + self._by_norm * self._tolerance.rtol
        allowed = self._row_sizes(probe.estimate)[rows].mul_(share)
        if self._by_norm and not self._tolerance.follows_scale:
            allowed += self._tolerance.atol
        return float(allowed.div_(probe.unit[rows]).norm()) + self._by_norm

    def _note(self, verdict: Verdict | None) -> None:
        if verdict is not None and (self.problem is None or verdict.rank < self.problem.rank):
            self.problem = verdict


def _is_noise(residual: Residual) -> bool:
    return residual.size <= SUSPECT * residual.noise + _NEGLIGIBLE
