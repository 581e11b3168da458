"""Whether one pass's results agree with a twin's, and whether that agreement shows anything."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf, sqrt
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradconf.function.arithmetic import HALVES
from gradconf.function.once import once
from gradconf.function.space import Part
from gradconf.function.subject import Subject
from gradconf.function.twin import Twin
from gradconf.jacobian.agreement import Agreement, rms
from gradconf.jacobian.measuring import Measuring, Open
from gradconf.jacobian.products import Kind, WrongEntry, comparable
from gradconf.jacobian.row_terms import SHORTEST, RowTerms
from gradconf.oracles.rounding import EXACT, Grade, Inside, grade_of, inside

_FAINT = 2**-4  # of the smallest normal number: under it, float16 has fewer than six bits
# Of a tensor. Without a reference the logic has been checked with more digits, and a pass need only
# rule out what a branch on the dtype could do to it: lose the gradient, or double it.
_RESOLVED_BY_ITSELF = 1 / 2

Why = Literal["wrong", "unresolved", "no truth", "overflow", "underflow", "cast", "operators"]


class Mismatch(NamedTuple):
    """`why` tells a difference beyond rounding from the ways in which nothing is shown."""

    why: Why
    kind: Kind
    path: str
    agreement: Agreement
    vector: str = ""  # how the vector differs from a dense one
    entry: WrongEntry | None = None


class Results(NamedTuple):
    """The function's tensors from one pass, and how to get the same ones from a twin.

    With `sizes`, those of a dense pass, each tensor is held only to the rounding of its size.
    """

    kind: Kind
    parts: Sequence[Part]
    actual: Sequence[Tensor]
    of: Callable[[Twin], Sequence[Tensor]]
    sizes: Sequence[float] = ()
    is_dense: bool = False


class Weighing:
    """`eager` gives the reference in the function's own dtypes, if there is one."""

    def __init__(
        self, subject: Subject, twin: Twin, eager: Callable[[], Twin | None] | None, factor: float
    ) -> None:
        self._subject, self._twin, self._eager, self._factor = subject, twin, eager, factor

    @once
    def inside(self) -> Inside:
        return inside(self._subject)

    def compare(self, results: Results, *, exact: bool = False) -> Mismatch | None:
        __tracebackhide__ = True
        subject, kind, parts = self._subject, results.kind, results.parts
        every = self._agreements(results, exact)
        measuring = Measuring(subject, self._twin, self._eager, results.of)
        doubted = {n: each for n, each in enumerate(every) if not each.is_plain()}
        for number, each in doubted.items() if results.is_dense and kind == "gradient" else ():
            each.row_terms = self._row_terms(parts[number])
        open_ = {n: each for n, each in doubted.items() if not each.holds()}
        grade = EXACT if exact else grade_of(self.inside.dtype if open_ else subject.dtype)
        for _ in measuring.steps(open_, grade) if open_ else ():
            for number in [n for n, each in open_.items() if each.holds()]:
                del open_[number]
            if not open_:
                break
        if open_:
            whys = _reasons(open_, any(map(_overflows, doubted.values())), measuring, grade)
            number = min(whys, key=lambda n: whys[n] != "wrong")
            return Mismatch(whys[number], kind, parts[number].path, open_[number])
        for number, each in enumerate(every) if not results.sizes else ():
            why = self._doubt(kind, each, grade) if number in doubted else None
            if why is None and kind != "output" and _is_faint(each):
                why = "underflow"
            if why is None and number in doubted and measuring.is_hidden(each, number, grade):
                why = "unresolved"
            if why in ("unresolved", "underflow") and measuring.is_residue(each, number):
                continue
            if why is not None:
                return Mismatch(why, kind, parts[number].path, each)
        if grade.bits < grade_of(subject.dtype).bits and not self._is_meant():
            number = max(doubted, key=lambda n: doubted[n].shares()[0])
            return Mismatch("cast", kind, parts[number].path, doubted[number])
        return None

    def _agreements(self, results: Results, exact: bool) -> list[Agreement]:
        __tracebackhide__ = True
        subject, truths, sizes = self._subject, results.of(self._twin), results.sizes
        elements = max(subject.inputs.size, subject.outputs.size)
        every: list[Agreement] = []
        greatest = cache(lambda: max(map(_finite_size, truths)))
        for part, given, true in zip(results.parts, results.actual, truths, strict=True):
            terms = elements / (part.size or 1)
            grade = EXACT if exact else grade_of(part.dtype).summing(terms)
            each = Agreement(given, true, part.dtype, grade, self._factor)
            each.rough = sizes[len(every)] if sizes else None
            # Where it is zero, terms as large as the other tensors may have cancelled.
            if not (each.size or each.greatest):
                others = greatest()
                if results.kind != "output" and not sizes:
                    others = others or _finite_size(subject.value)
                each.rough = max(others * sqrt(terms), each.rough or 0)
            every.append(each)
        return every

    def _row_terms(self, part: Part) -> RowTerms | None:
        """Finer dtypes need none. Few outputs would leave too few random signs in a row's sums."""
        if part.dtype not in HALVES or not part.shape or part.shape[-1] <= SHORTEST:
            return None
        if any(each.size < part.size for each in self._subject.outputs.parts):
            return None
        return RowTerms(partial(self._shapes_like, part), self._factor)

    def _shapes_like(self, part: Part) -> dict[str, Tensor]:
        """The input itself, and the first output of its shape."""
        subject, twin = self._subject, self._twin.subject
        slot = subject.binding.variables[subject.inputs.parts.index(part)]
        found = {part.path: twin.binding.values(slot).to(twin.inputs.device, torch.float64)}
        outputs = subject.outputs.parts
        for each in [e for e in outputs if (e.shape, e.dtype) == (part.shape, part.dtype)][:1]:
            found[each.path] = comparable(twin.outputs, twin.values_at_start)[
                outputs.index(each)
            ].double()
        return found

    def _doubt(self, kind: Kind, agreement: Agreement, grade: Grade) -> Why | None:
        """Why agreement shows nothing, if it does not."""
        if not agreement.size < inf:
            unknown = agreement.truth.isnan()
            if (unknown & ~agreement.actual.isnan() if kind == "output" else unknown).any():
                return "no truth"
        if kind != "output" and _overflows(agreement):
            return "overflow"
        own = agreement.grade
        limit = max(grade.resolved, own.resolved, self._factor * own.relative)
        is_resolved = agreement.is_resolved(limit if self._eager else _RESOLVED_BY_ITSELF)
        return None if is_resolved else "unresolved"

    def _is_meant(self) -> bool:
        """Whether the function may compute with fewer digits than its tensors have."""
        __tracebackhide__ = True
        if self._eager is None or self.inside.by_autocast or self.inside.dtype.itemsize >= 4:
            return True
        eager = self._eager()
        return eager is not None and inside(eager.subject).dtype.itemsize < 4


def _reasons(open_: Open, overflows: bool, measuring: Measuring, grade: Grade) -> dict[int, Why]:
    """Why each of these tensors differs by more than rounding."""
    __tracebackhide__ = True
    narrow = measuring.with_narrow_operators()
    found: dict[int, Why] = dict.fromkeys(open_, "wrong")
    for number, each in open_.items():
        if overflows and not each.is_finite():
            found[number] = "overflow"
        elif narrow and each.is_repeated_by(narrow[number]):
            found[number] = "operators"
        elif each.is_finite() and measuring.is_blind(grade):
            found[number] = "unresolved"
    return found


def _finite_size(tensor: Tensor) -> float:
    return rms(tensor.nan_to_num(0, 0, 0))


def _overflows(agreement: Agreement) -> bool:
    return agreement.greatest > torch.finfo(agreement.dtype).max


def _is_faint(agreement: Agreement) -> bool:
    """Whether a tensor is lost among the subnormal numbers."""
    edge = _FAINT * agreement.grade.tiny
    return agreement.size < edge and 0 < agreement.greatest < edge
