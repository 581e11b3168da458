"""The passes in which a function is compared with a twin that has more digits."""

from collections.abc import Callable
from functools import partial
from math import frexp, inf, sqrt

from torch import Tensor

from gradconf.config.fields import Settings
from gradconf.function import tree
from gradconf.function.modes import Mode
from gradconf.function.space import Space, dense, largest
from gradconf.function.subject import Subject
from gradconf.function.twin import Twin
from gradconf.jacobian.agreement import rms
from gradconf.jacobian.products import Product, Tensors, WrongEntry, comparable, pieces
from gradconf.jacobian.tolerance import Size, Tolerance
from gradconf.jacobian.weighing import Mismatch, Results, Weighing
from gradconf.oracles.rounding import DOUBLE, EXACT, grade_of

_RETRIES = 2  # other vectors, where one cancels by chance or leaves the range of the dtype
_LOSS_SCALE = 2**12  # the most by which a vector is scaled, which leaves float16 room for sums


class Against:
    """`eager` gives the reference in the function's own dtypes, if there is one."""

    def __init__(
        self,
        subject: Subject,
        twin: Twin,
        eager: Callable[[], Twin | None] | None,
        settings: Settings,
        tolerance: Tolerance,
    ) -> None:
        self._subject, self._twin, self._settings = subject, twin, settings
        self._tolerance, self._has_reference = tolerance, eager is not None
        self._weighing = Weighing(subject, twin, eager, settings.reference_factor)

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

        def joined(own: Space, values: Tensors, extras: dict[str, Tensor]) -> Tensors:
            if not others:
                return comparable(own, values)
            rest = extra.flatten([extras.get(path) for path in others])
            return comparable(own, values) + pieces(extra.parts, rest)

        def of(twin: Twin) -> Tensors:
            return joined(twin.subject.outputs, *twin.outputs())

        actual = joined(space, subject.values_at_start, others)
        return self._weighing.compare(Results("output", space.parts + extra.parts, actual, of))

    def derivatives(self, mode: Mode, columns: range) -> Mismatch | None:
        __tracebackhide__ = True
        product = Product(self._subject, mode, columns)
        if not product.parts or not product.span:
            return None
        vector, actual = product.first()
        found = self._along(product, vector, actual, is_dense=True)
        for _ in range(_RETRIES):
            if found is None or (scale := _rescaling(found)) is None:
                break
            vector = product.draw(scale)
            actual = product.actual(vector)
            earlier, found = found, self._along(product, vector, actual, is_dense=True)
            if earlier.why == "overflow" and found and not found.agreement.is_finite():
                return earlier  # the slope itself overflows, whatever it is multiplied by
        # What no scale lifts is rounded rightly, and the wider version shows if its logic is right.
        if found is not None and (found.why != "underflow" or self._has_reference):
            return found
        return self._along_others(product, vector, actual)

    def _along_others(self, product: Product, dense: Tensors, actual: Tensors) -> Mismatch | None:
        """Only a fault counts here, since the dense vector has shown all that needs resolving."""
        __tracebackhide__ = True
        sizes: list[float] = []
        for name, other in product.specials(dense):
            # A few outputs may be saturated, where a right gradient has lost all its own digits.
            sizes = sizes or [rms(each) for each in actual]
            found = self._along(product, other, product.actual(other), sizes)
            if found is not None and found.why == "wrong":
                return found._replace(vector=name)
        for name, other in product.alone(dense):
            found = self._along(product, other, product.actual(other, name))
            if found is not None and found.why == "wrong":
                return found._replace(vector=name)
        return None

    def _along(
        self,
        product: Product,
        vector: Tensors,
        actual: Tensors,
        sizes: list[float] | None = None,
        *,
        is_dense: bool = False,
    ) -> Mismatch | None:
        __tracebackhide__ = True
        of, compare = partial(product.of, vector=vector), self._weighing.compare
        results = Results(product.kind, product.parts, actual, of, sizes or (), is_dense)
        if sizes or grade_of(self._subject.dtype) is not DOUBLE:
            return compare(results)
        if (close := compare(results, exact=True)) is None:
            return None
        found = compare(results)
        if close.why == "wrong" and (entry := self._wrong_entry(product, vector, close)):
            return (found if found and found.why == "wrong" else close)._replace(entry=entry)
        return found

    def _wrong_entry(self, product: Product, vector: Tensors, close: Mismatch) -> WrongEntry | None:
        """The entry behind the worst element, if it is beyond the tolerance for one entry."""
        __tracebackhide__ = True
        number = [each.path for each in product.parts].index(close.path)
        part, agreement, inside = product.parts[number], close.agreement, self._weighing.inside
        sizes = agreement.truth.abs().nan_to_num_(0, 0, 0)
        size = Size(rms(sizes) / sqrt(max(1, len(product.span) / part.size)), largest(sizes), 0)
        atol = self._tolerance.atol_for(size, EXACT.relative)
        apart = (agreement.actual - agreement.truth).abs().nan_to_num_(inf, inf)
        excess = apart.masked_fill_(agreement.error == 0, 0) / self._tolerance.allowed(sizes, atol)
        target = int(excess.nan_to_num_(0).argmax())
        if part.dtype.is_complex:
            both = complex((agreement.actual - agreement.truth).reshape(-1)[target])
            target = 2 * target + (abs(both.imag) > abs(both.real))
        entry = product.entry_behind(self._twin, vector, number, target)
        allowed = float(self._tolerance.allowed(sizes.new_tensor(abs(entry.truth)), atol))
        is_cast = inside.dtype is not self._subject.dtype
        rounding = grade_of(inside.dtype).relative if is_cast else DOUBLE.overall
        # Without a cast, a loud element elsewhere leaves only its last digits in this entry.
        rounding *= size.largest if is_cast else entry.neighbours
        allowed += self._settings.reference_factor * (rounding + EXACT.overall * size.largest)
        return entry if abs(entry.actual - entry.truth) > allowed else None


def _rescaling(found: Mismatch) -> float | None:
    """The size of another vector that may decide where this one did not."""
    if found.why == "overflow":
        return 1 / _LOSS_SCALE
    if found.why not in ("unresolved", "underflow"):
        return None
    size = found.agreement.greatest
    return min(2.0 ** -frexp(size)[1], _LOSS_SCALE) if size < found.agreement.grade.tiny else 1
