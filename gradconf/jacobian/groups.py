"""Entries that lie under the noise add up when their inputs move together along the gradient."""

from collections.abc import Iterator
from itertools import pairwise
from math import inf

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.space import Part, largest
from gradconf.jacobian.careful import CarefulProbes
from gradconf.jacobian.modes import SUSPECT, Jacobian
from gradconf.jacobian.tolerance import FAINT, GROSS, RESOLVED
from gradconf.jacobian.verdict import Unresolved
from gradconf.oracles.line import Line
from gradconf.oracles.stencils import ONE_SIDE, Estimate

# Where the groups part, relative to an input's typical gradient. In a cross-entropy over some
# thousand classes these separate the tail of the softmax, its head, and the targets.
_SIZES = (0, 1 / 256, 1 / 4, inf)
_RESIDUE = 100  # spacings of the largest gradient: what is left where terms should cancel
_UNDER_THE_NOISE = 16  # a slope's error is about as many times the noise in the values
_HELD_BACK = 1 / 8  # of its step, an input shows its fault too faintly beside the others
_KINKED = 16  # times its least error, a row has met a kink along this direction


class Groups:
    def __init__(self, jacobian: Jacobian, probes: CarefulProbes, columns: range) -> None:
        self._jacobian = jacobian
        self._differences = jacobian.differences
        self._subject = jacobian.subject
        self._probes = probes
        self._draws = Draws(self._subject.inputs.device, stream=9)
        self._weights = self._draws.vector(self._subject.outputs.size)
        self.were_moved = False
        self._inputs = {
            number: part
            for number, part in enumerate(self._subject.inputs.parts)
            if part.size and part.start in columns
        }

    def examine(self) -> Unresolved | None:
        """Compare along each group that dense probes leave in doubt. Returns one that stays so."""
        __tracebackhide__ = True
        worst = None
        self._probes.search_again()
        for output, part in enumerate(self._subject.outputs.parts):
            for found in self._of_output(output, part) if part.size else ():
                worst = found if worst is None or found.share > worst.share else worst
            if self._probes.found_a_bug:
                break
        return worst

    def _of_output(self, output: int, part: Part) -> Iterator[Unresolved]:
        __tracebackhide__ = True
        inputs, outputs = self._subject.inputs, self._subject.outputs
        by_rows = self._jacobian.by_rows()
        if by_rows is not None:
            gradient = by_rows.gradient(output, self._weights).nan_to_num_(0, 0, 0)
            strengths = {n: float(inputs.of(p, gradient).norm()) for n, p in self._inputs.items()}
            signs = gradient.sign()
        else:
            gradient, signs = None, self._subject.point.sign()
            strengths = {n: self._tangent_norm(each, part) for n, each in self._inputs.items()}
        signs.masked_fill_(signs == 0, 1)
        errors = outputs.of(part, self._probes.errors)
        noise = float(errors.norm())
        sizes = {n: strengths[n] / max(p.size, part.size) ** 0.5 for n, p in self._inputs.items()}
        residue = max(FAINT, _RESIDUE * self._differences.precision.roundoff) * max(sizes.values())
        if (
            _UNDER_THE_NOISE * max(sizes.values()) <= largest(errors) <= RESOLVED
            and not self._probes.measurements.slopes[output]
        ):
            residue = inf  # nothing moves, so all of it is rounding
        live = [number for number, size in sizes.items() if size > residue]
        # In float64 the faint entries of a loud row are owed a closer look than a share of it.
        is_blurred = self._differences.own.is_double or any(
            SUSPECT * largest(errors) > GROSS * self._typical(gradient, number, sizes[number])
            for number in live
        )
        if is_blurred or len(live) < len(sizes):
            for group in self._by_size(gradient, live, every=is_blurred):
                for line in self._lines(group * (1 if gradient is None else signs)):
                    self._compare(part, line)
                    if self._probes.found_a_bug:
                        return
        for number in live:
            if not SUSPECT * noise <= GROSS * strengths[number]:
                line = next(self._lines(self._mask([number]) * signs))
                share = self._share(part, self._compare(part, line))
                if self._probes.found_a_bug:
                    return
                if not share <= GROSS:
                    yield Unresolved(output, number, share)
        # An input that autograd calls still must be seen to be so, beside what the others do.
        signal = max((strengths[n] * self._inputs[n].size ** 0.5 for n in live), default=inf)
        if (still := [n for n in sizes if n not in live]) and not noise <= GROSS * signal:
            found = self._compare(part, next(self._lines(self._mask(still) * signs)))
            if not (share := float(outputs.of(part, found.error).norm()) / signal) <= GROSS:
                yield Unresolved(output, still[0], share)

    def _typical(self, gradient: Tensor | None, input: int, size: float) -> float:
        """An input's root mean square `size`, unless a few poles make that large."""
        if gradient is None or size <= 1:
            return size
        own = self._subject.inputs.of(self._inputs[input], gradient)
        return min(size, max(1, float(own[own != 0].abs_().median())))

    def _by_size(self, gradient: Tensor | None, live: list[int], every: bool) -> Iterator[Tensor]:
        """The inputs that autograd calls still, then the others by the size of their gradient."""
        inputs = self._subject.inputs
        still = self._mask([number for number in self._inputs if number not in live])
        if gradient is None:
            groups = [still, self._mask(live)]
        else:
            relative = torch.zeros_like(gradient)
            for part in (self._inputs[number] for number in live):
                own = inputs.of(part, gradient).abs()
                torch.div(own, own.square().mean().sqrt(), out=inputs.of(part, relative))
            groups = [self._mask(list(self._inputs)) & (relative == 0)]
            groups += [(relative > low) & (relative <= high) for low, high in pairwise(_SIZES)]
            if self._differences.own.is_double:  # dense probes have seen the large entries well
                groups.pop()
        return (group for group in groups[: None if every else 1] if group.any())

    def _mask(self, numbers: list[int]) -> Tensor:
        mask = self._subject.inputs.zeros().bool()
        for part in (self._inputs[number] for number in numbers):
            mask[part.start : part.stop] = True
        return mask

    def _tangent_norm(self, input: Part, output: Part) -> float:
        direction = self._draws.direction(self._subject.inputs, range(input.start, input.stop))
        tangent = self._subject.outputs.of(output, self._jacobian.apply(direction))
        return float(tangent.nan_to_num(0, 0, 0).norm())

    def _lines(self, signs: Tensor) -> Iterator[Line]:
        """Along these signs, and then for the inputs that an edge has held back, away from it."""
        differences, room = self._differences, self._differences.room
        lengths = self._draws.vector(len(signs)).abs() * room.scales
        reach, wanted = differences.precision.widest_reach, lengths * signs
        yield (line := Line.roomiest(differences, wanted, reach))
        if (held := line.direction.abs() < _HELD_BACK * wanted.abs()).any():
            away = room.fitted(room.to_one_side(lengths, held), reach, both_ways=False)
            yield Line(differences, away, ONE_SIDE)

    def _compare(self, output: Part, line: Line) -> Estimate:
        __tracebackhide__ = True
        outputs = self._subject.outputs
        self.were_moved = True
        rows = outputs.zeros().bool()
        rows[output.start : output.stop] = True
        estimate = self._probes.measurements.along(line, None if rows.all() else rows)
        quiet = estimate.error <= _KINKED * self._probes.errors
        usable = (quiet if quiet.any() else estimate.error < inf) & rows
        self._probes.compare(line, estimate, usable, self._weights)
        return estimate

    def _share(self, output: Part, estimate: Estimate) -> float:
        """The error of a direction's slope, relative to it: over all rows, or the quiet ones."""
        rows = slice(output.start, output.stop)
        (slope, error), weights = estimate.of(rows), self._weights[rows]
        shares = []
        for kept in (error < inf, error <= _KINKED * self._probes.errors[rows]):
            signal = max(abs(float(weights[kept].dot(slope[kept]))), float(slope[kept].norm()))
            shares.append(float(error[kept].norm()) / signal if signal else inf)
        return min(shares)
