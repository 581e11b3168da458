"""Comparing a function's outputs and derivatives with those of a twin that has more digits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from math import frexp, inf, sqrt
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradconf.function import tree
from gradconf.function.arithmetic import Grid
from gradconf.function.modes import Mode
from gradconf.function.once import once
from gradconf.function.space import Part, Space, dense, largest
from gradconf.function.subject import Subject
from gradconf.function.twin import Refused, Twin
from gradconf.jacobian.agreement import NEARER, Agreement, rms
from gradconf.jacobian.products import Kind, Product, WrongEntry, pieces
from gradconf.jacobian.tolerance import Size, Tolerance
from gradconf.oracles.rounding import (
    DOUBLE,
    EXACT,
    SINGLE,
    Grade,
    Inside,
    finest_grids,
    grade_of,
    inside,
)

_RUNS = 8  # on other grids. Half of the largest change in so many is about one deviation
_COARSER = 3  # bits, for the runs that look for kinks within reach of rounding
# Of the most that rounding may excuse. In bfloat16 they are 2.5%, which a term that is missing from
# a row of a thousand exceeds, and 1%, a few times what rounding does to well-scaled inputs.
_SIZABLE, _SENSITIVE = 0.25, 0.1
_RETRIES = 2  # other vectors, where one cancels by chance or leaves the range of the dtype
_LOSS_SCALE = 2**12  # the most by which a vector is scaled, which leaves float16 room for sums

Measure = Callable[[Twin], Sequence[Tensor]]


class Mismatch(NamedTuple):
    """`why` tells a difference beyond rounding from the ways in which nothing is shown."""

    why: Literal["wrong", "unresolved", "no truth", "overflow", "cast"]
    kind: Kind
    path: str
    agreement: Agreement
    vector: str = ""  # how the vector differs from a dense one
    entry: WrongEntry | None = None


class Against:
    """`eager` gives the reference in the function's own dtypes, if there is one."""

    def __init__(
        self,
        subject: Subject,
        twin: Twin,
        eager: Callable[[], Twin | None] | None,
        factor: float,
        tolerance: Tolerance,
    ) -> None:
        self._subject, self._twin, self._eager = subject, twin, eager
        self._factor, self._tolerance = factor, tolerance

    @once
    def inside(self) -> Inside:
        return inside(self._subject)

    def outputs(self) -> Mismatch | None:
        __tracebackhide__ = True
        subject, space = self._subject, self._subject.outputs
        found: dict[str, Tensor] = {}
        if self._twin.extras and subject.binding.has_gradient is None:
            found = tree.tensors_in(subject.binding.call(subject.binding.tensors), "output")
        others = {
            path: dense(found[path])
            for path, true in self._twin.extras.items()
            if path in found and found[path].is_floating_point()
            if dense(found[path]).shape == true.shape
        }
        extra = Space([*others], [*others.values()], space.device)

        def measure(twin: Twin) -> list[Tensor]:
            value, extras = twin.outputs()
            rest = extra.flatten([extras.get(path) for path in others])
            return pieces(space.parts, value) + pieces(extra.parts, rest)

        actual = pieces(space.parts, subject.value)
        actual += pieces(extra.parts, extra.flatten([*others.values()]))
        return self._compare("output", space.parts + extra.parts, actual, measure)

    def derivatives(self, mode: Mode, columns: range) -> Mismatch | None:
        __tracebackhide__ = True
        product = Product(self._subject, mode, columns)
        if not product.parts or not product.span:
            return None
        vector, actual = product.first()
        found = self._along(product, vector, actual)
        for _ in range(_RETRIES):
            scale = _rescaling(found)
            if scale is None:
                break
            vector = product.rounded(product.draw() * scale)
            actual = product.actual(vector)
            earlier, found = found, self._along(product, vector, actual)
            if earlier and earlier.why == "overflow" and found and _is_not_finite(found):
                return earlier  # the slope itself overflows, whatever it is multiplied by
        if found is not None:
            return found
        # A few outputs may be saturated, where a right gradient has lost all its own digits.
        sizes = [rms(each) for each in pieces(product.parts, actual)]
        for vectors, rough in ((product.specials(vector), sizes), (product.alone(vector), [])):
            for name, other in vectors:
                found = self._along(product, other, product.actual(other, name), rough)
                if found is not None and found.why == "wrong":
                    return found._replace(vector=name)
        return None  # the dense vector has shown all that needs resolving

    def _along(
        self, product: Product, vector: Tensor, actual: Tensor, sizes: Sequence[float] = ()
    ) -> Mismatch | None:
        __tracebackhide__ = True

        def measure(twin: Twin) -> list[Tensor]:
            return pieces(product.parts, product.of(twin, vector))

        given = (product.kind, product.parts, pieces(product.parts, actual), measure)
        if grade_of(self._subject.dtype) is not DOUBLE or sizes:
            return self._compare(*given, sizes)
        if (close := self._compare(*given, exact=True)) is None:
            return None
        found = self._compare(*given)
        if close.why == "wrong" and (entry := self._wrong_entry(product, vector, close)):
            is_plain = found is None or found.why != "wrong"
            return (close if is_plain or found is None else found)._replace(entry=entry)
        return found

    def _compare(
        self,
        kind: Kind,
        parts: Sequence[Part],
        actual: Sequence[Tensor],
        measure: Measure,
        sizes: Sequence[float] = (),
        *,
        exact: bool = False,
    ) -> Mismatch | None:
        __tracebackhide__ = True
        subject, every = self._subject, self._agreements(kind, parts, actual, measure, sizes, exact)
        doubted = {n: each for n, each in enumerate(every) if not each.is_plain()}
        open_ = {n: each for n, each in doubted.items() if not each.holds()}
        grade = EXACT if exact else grade_of(self.inside.dtype if open_ else subject.dtype)
        for _ in self._measuring(open_, measure, grade) if open_ else ():
            for number in [n for n, each in open_.items() if each.holds()]:
                del open_[number]
            if not open_:
                break
        overflows = any(_overflows(every[number]) for number in doubted)
        for number, each in open_.items():
            is_range = overflows and not largest(each.error) < inf
            return Mismatch("overflow" if is_range else "wrong", kind, parts[number].path, each)
        for number, each in enumerate(every) if not sizes else ():
            why = self._doubt(kind, each, grade) if number in doubted else None
            if why is None and kind != "output" and _is_faint(each):
                why = "unresolved"
            if why is None and number in doubted and self._is_hidden(each, measure, number, grade):
                why = "unresolved"
            if why == "unresolved" and self._is_residue(each, measure, number):
                continue
            if why is not None:
                return Mismatch(why, kind, parts[number].path, each)
        if grade.bits < grade_of(subject.dtype).bits and not self._is_meant():
            number = max(doubted, key=lambda n: doubted[n].shares()[0])
            return Mismatch("cast", kind, parts[number].path, doubted[number])
        return None

    def _agreements(
        self,
        kind: Kind,
        parts: Sequence[Part],
        actual: Sequence[Tensor],
        measure: Measure,
        sizes: Sequence[float],
        exact: bool,
    ) -> list[Agreement]:
        __tracebackhide__ = True
        subject, truths, every = self._subject, measure(self._twin), []
        elements = max(subject.inputs.size, subject.outputs.size)
        greatest = cache(lambda: max(rms(each.nan_to_num(0, 0, 0)) for each in truths))
        for number, (part, given, true) in enumerate(zip(parts, actual, truths, strict=True)):
            terms, rough = elements / (part.size or 1), sizes[number] if sizes else None
            grade = EXACT if exact else grade_of(part.dtype).summing(terms)
            if not true.any():  # terms as large as the other tensors may have cancelled in it
                others = greatest()
                if kind != "output" and not sizes:
                    others = others or rms(subject.value.nan_to_num(0, 0, 0))
                rough = max(others * sqrt(terms), rough or 0)
            every.append(Agreement(given, true, part.dtype, grade, self._factor, rough=rough))
        return every

    def _measuring(
        self, open_: dict[int, Agreement], measure: Measure, grade: Grade
    ) -> Iterator[None]:
        """Learn more about rounding, step by step, for as long as some tensor needs it."""
        __tracebackhide__ = True
        with suppress(Refused):
            if self._eager is not None and (eager := self._eager()) is not None:
                found = measure(eager)
                for number, each in open_.items():
                    each.allow_for(found[number])
                    each.accept(found[number])
                yield
        for run, grid in enumerate(grade.grids(_RUNS), 1):
            with suppress(Refused):  # as at the edge of a domain
                found = self._on(grid, measure)
                for number, each in open_.items():
                    each.allow_for(found[number], 1 / 2 if self._eager else 1)
            if run.bit_count() == 1:  # judging costs as much as a run
                yield
        for grid in grade.grids(_RUNS // 2, _COARSER):
            with suppress(Refused):
                far, near = (self._bends(open_, measure, grid, side) for side in (1, 1 / NEARER))
                for number, each in open_.items():
                    each.allow_for_jumps(far[number], near[number])
        yield
        if self._eager is not None and grade.bits >= SINGLE.bits:
            self._measure_the_function(open_, measure)
            yield

    def _bends(
        self, open_: dict[int, Agreement], measure: Measure, grid: Grid, side: float
    ) -> dict[int, Tensor]:
        __tracebackhide__ = True
        ahead, behind = (self._on(grid._replace(side=each), measure) for each in (side, -side))
        return {n: each.bend(ahead[n], behind[n]) for n, each in open_.items()}

    def _on(self, grid: Grid, measure: Measure) -> Sequence[Tensor]:
        __tracebackhide__ = True
        with self._twin.rounding_to(grid):
            return measure(self._twin)

    def _measure_the_function(self, open_: dict[int, Agreement], measure: Measure) -> None:
        """It may be right, and yet lose more digits than the reference's algorithm does."""
        __tracebackhide__ = True
        subject = self._subject
        with suppress(Refused), ExitStack() as undo:
            itself = Twin(subject, subject.binding.func, None, undo)
            for grid in finest_grids(subject.dtype.to_real(), _RUNS):
                with itself.rounding_to(grid):
                    found = measure(itself)
                for number, each in open_.items():
                    each.allow_for_own(found[number])

    def _doubt(
        self, kind: Kind, agreement: Agreement, grade: Grade
    ) -> Literal["unresolved", "no truth", "overflow"] | None:
        """Why agreement shows nothing, if it does not."""
        unknown = agreement.truth.isnan()
        if (unknown & ~agreement.actual.isnan() if kind == "output" else unknown).any():
            return "no truth"
        if kind != "output" and _overflows(agreement):
            return "overflow"
        if self._eager is None:  # the same code has been checked with more digits
            return None if agreement.is_resolved(1 / 2) else "unresolved"
        limit = max(
            grade.resolved, agreement.grade.resolved, self._factor * agreement.grade.relative
        )
        return None if agreement.is_resolved(limit) else "unresolved"

    def _is_hidden(self, agreement: Agreement, measure: Measure, number: int, grade: Grade) -> bool:
        """Whether a sizable error, which the reference in the same dtype does not make, is excused
        only because the result is so sensitive to the inputs' last digits.
        """
        __tracebackhide__ = True
        if self._eager is None or agreement.is_resolved(_SIZABLE * grade.resolved):
            return False
        with suppress(Refused):
            eager = self._eager()
            if eager is None or agreement.is_as_close_as(measure(eager)[number]):
                return False
            near = self._on(next(grade.grids(1))._replace(side=1 / NEARER), measure)[number]
            return agreement.sensitivity(near) > _SENSITIVE * grade.resolved
        return False

    def _is_residue(self, agreement: Agreement, measure: Measure, number: int) -> bool:
        """Whether a tensor is zero, and the twin's result only what its own rounding has left."""
        __tracebackhide__ = True
        for grid in finest_grids(self._twin.binding.wide):
            with suppress(Refused):
                if agreement.is_residue(self._on(grid, measure)[number]):
                    return True
        return False

    def _is_meant(self) -> bool:
        """Whether the function may compute with fewer digits than its tensors have."""
        __tracebackhide__ = True
        if self._eager is None or self.inside.by_autocast or self.inside.dtype.itemsize >= 4:
            return True
        eager = self._eager()
        return eager is not None and inside(eager.subject).dtype.itemsize < 4

    def _wrong_entry(self, product: Product, vector: Tensor, close: Mismatch) -> WrongEntry | None:
        """The entry behind the worst element, if it is beyond the tolerance for one entry."""
        __tracebackhide__ = True
        part, agreement = next(e for e in product.parts if e.path == close.path), close.agreement
        target = int(agreement.error.argmax())
        if part.dtype.is_complex:
            apart = complex((agreement.actual - agreement.truth).reshape(-1)[target])
            target = 2 * target + (abs(apart.imag) > abs(apart.real))
        entry = product.entry_behind(self._twin, vector, part.start + target)
        sizes = agreement.truth.abs().nan_to_num_(0, 0, 0)
        size = Size(rms(sizes) / sqrt(max(1, len(product.span) / part.size)), largest(sizes), 0)
        atol = self._tolerance.atol_for(size, EXACT.relative)
        allowed = float(self._tolerance.allowed(vector.new_tensor(abs(entry.truth)), atol))
        is_cast = self.inside.dtype is not self._subject.dtype
        rounding = grade_of(self.inside.dtype).relative if is_cast else DOUBLE.overall
        allowed += self._factor * rounding * size.largest
        return entry if abs(entry.actual - entry.truth) > allowed else None


def _overflows(agreement: Agreement) -> bool:
    return largest(agreement.truth.abs().nan_to_num_(0, 0, 0)) > torch.finfo(agreement.dtype).max


def _is_not_finite(found: Mismatch) -> bool:
    return not largest(found.agreement.error) < inf


def _is_faint(agreement: Agreement) -> bool:
    """Whether a tensor is lost among the subnormal numbers, which leave it under six bits."""
    tiny = agreement.grade.tiny
    return bool(tiny) and 0 < largest(agreement.truth.abs()) < tiny / 16


def _rescaling(found: Mismatch | None) -> float | None:
    """The size of another vector that may decide where this one did not."""
    if found is None or found.why not in ("unresolved", "overflow"):
        return None
    size = largest(found.agreement.truth.abs().nan_to_num_(0, 0, 0))
    if found.why == "overflow":
        return 1 / _LOSS_SCALE
    return min(2.0 ** -frexp(size)[1], _LOSS_SCALE) if size < found.agreement.grade.tiny else 1
