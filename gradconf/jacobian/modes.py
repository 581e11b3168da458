"""Autograd's Jacobian as a mode can reach it, and how reverse mode does so by rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from math import ceil, hypot, inf, sqrt
from typing import NamedTuple

from torch import Tensor

from gradconf.function.draws import CLEAR, SPREAD, Draws, density
from gradconf.function.modes import Reverse
from gradconf.function.once import once
from gradconf.function.space import Space, largest
from gradconf.jacobian.progress import with_progress
from gradconf.oracles.differences import Differences
from gradconf.oracles.stencils import Estimate

Apply = Callable[[Tensor], Tensor]

# Rows share a backward pass if their errors are within a factor of 2**4. Under a thousandth of a
# wrong entry all errors are alike.
_BAND, QUIET = 4, 1e-3
_BLOCK_NOISE, _MOST_BLOCKS = 1 / 16, 8  # a wrong entry leaves a residual of 1/4 or more
SUSPECT = 2  # times its noise, a residual starts a search. That is eight deviations.


class Tester(NamedTuple):
    """The two sides of a probe, in comparable form."""

    analytical: Apply  # from a direction
    numerical: Apply  # from the slopes along it
    scale: float = 1.0  # of a residual, to that of weights which are drawn as the direction is


class Probe(NamedTuple):
    direction: Tensor
    estimate: Estimate
    unit: Tensor  # for each row, the size of the faults that are looked for
    least: float  # of the units
    weights: Tensor  # over the rows, in reverse mode


class Residual(NamedTuple):
    """Of some rows of a probe, in its units."""

    rows: Tensor
    size: float
    noise: float


class Jacobian(ABC):
    """`source` and `target` are the spaces of the vectors that the mode takes and gives."""

    source: Space
    target: Space
    side: str  # what the target is to the function
    vector_name: str
    product_name: str

    def __init__(self, differences: Differences) -> None:
        self.differences = differences
        self.subject = differences.subject

    @abstractmethod
    def apply(self, vector: Tensor) -> Tensor: ...

    @abstractmethod
    def between(self, weights: Tensor, direction: Tensor) -> Tensor:
        """`weights @ J @ direction`."""

    @abstractmethod
    def sample(self, columns: range) -> tuple[Tensor, Tensor]:
        """A dense vector and its product, if possible one that is already known."""

    def apply_once(self, vector: Tensor) -> Tensor:
        """This may spoil the vector, and the next pass may spoil its result."""
        return self.apply(vector)

    def apply_apart(self, vector: Tensor) -> Iterator[tuple[int | None, Tensor]]:
        """Shares of the product, for each output alone where the mode can leave others out."""
        yield None, self.apply(vector)

    @abstractmethod
    def span(self, columns: range) -> range:
        """The positions of the source that matter, each of which costs the full matrix a pass."""

    @abstractmethod
    def tester(self, draws: Draws | None, emphasis: Tensor | None, apply: Apply) -> Tester:
        """For one probe. `emphasis` weights the rows. With no `draws`, a known pass may serve."""

    @abstractmethod
    def residuals(self, probe: Probe, usable: Tensor) -> Iterator[Residual]: ...

    @abstractmethod
    def along(self, row: int) -> Callable[[Tensor], float]:
        """One output's derivative along any direction."""

    @abstractmethod
    def entries(self, rows: range, columns: range) -> Tensor: ...

    @abstractmethod
    def times(self, matrix: Tensor, vector: Tensor, columns: range) -> tuple[Tensor, range]:
        """The mode's product with a matrix of entries, and its positions in the target."""

    @abstractmethod
    def modulus(self, block: Tensor, rows: Tensor, width: int) -> Tensor:
        """Absolute values, in which both halves of a complex entry get its modulus."""

    @abstractmethod
    def cells(self, row: int, column: int) -> list[tuple[int, int]]:
        """The halves of an entry. As in torch, they pair the target's positions."""

    @abstractmethod
    def by_rows(self) -> "ByRows | None":
        """Reverse mode, where it may serve to choose directions."""

    @once
    def weakest_share(self) -> float:
        """The typical gradient of the faintest input, over that of all; zero if unknown."""
        __tracebackhide__ = True
        inputs, by_rows = self.subject.inputs, self.by_rows()
        if len(inputs.parts) == 1:
            return 1.0
        if by_rows is None or len(self.subject.outputs.parts) > 1:
            return 0.0
        _, gradient = by_rows.sample(range(inputs.size))
        norms = [(float(inputs.of(part, gradient).norm()), part.size) for part in inputs.parts]
        overall = hypot(*(norm for norm, _ in norms)) / sqrt(inputs.size)
        least = min(norm / sqrt(size) for norm, size in norms if size)
        return min(1, least / overall) if 0 < overall < inf else 0.0

    def _kept(self, over_rows: Tensor) -> Tensor:
        left_out = self.differences.left_out
        return over_rows if left_out is None else over_rows.masked_fill(left_out, 0)


class ByRows(Jacobian):
    side, vector_name, product_name = "input", "grad_output", "gradient"

    def __init__(self, reverse: Reverse, differences: Differences) -> None:
        super().__init__(differences)
        self._reverse = reverse
        self.source, self.target = self.subject.outputs, self.subject.inputs

    def apply(self, vector: Tensor) -> Tensor:
        __tracebackhide__ = True
        return self._reverse.pull(self._kept(vector))

    def apply_once(self, vector: Tensor) -> Tensor:
        __tracebackhide__ = True
        return self._reverse.pull(self._kept(vector), copies=False)

    def apply_apart(self, vector: Tensor) -> Iterator[tuple[int | None, Tensor]]:
        __tracebackhide__ = True
        for output, part in enumerate(self.source.parts):
            if part.size:
                yield output, self.gradient(output, vector)

    def between(self, weights: Tensor, direction: Tensor) -> Tensor:
        return self.apply(weights).dot(direction)

    def gradient(self, output: int, weights: Tensor) -> Tensor:
        """From one output, with its stretch of the weights."""
        __tracebackhide__ = True
        part = self.source.parts[output]
        return self._reverse.product(output, self.source.of(part, self._kept(weights)))

    def sample(self, columns: range) -> tuple[Tensor, Tensor]:
        return self._first

    def span(self, columns: range) -> range:
        return range(self.source.size)

    def tester(self, draws: Draws | None, emphasis: Tensor | None, apply: Apply) -> Tester:
        __tracebackhide__ = True
        is_alone = self.source.size == 1
        if (draws is None and emphasis is None) or (is_alone and apply == self.apply):
            weights, gradient = self._first
        else:
            weights = self._reverse.weights if draws is None else draws.vector(self.source.size)
            weights = weights if emphasis is None else weights * emphasis
            gradient = apply(weights)
        if is_alone:  # so its weight is known, and one pass serves all probes
            return Tester(gradient.dot, weights.dot, 1 / largest(weights))
        return Tester(gradient.dot, weights.dot, 1 if draws else density(CLEAR) / density(SPREAD))

    def residuals(self, probe: Probe, usable: Tensor) -> Iterator[Residual]:
        __tracebackhide__ = True
        error = probe.estimate.error / probe.unit
        bands = error.clamp(min=QUIET).log2_().div_(_BAND).floor_().masked_fill_(~usable, inf)
        while (lowest := float(bands.min())) < inf:
            band = (bands == lowest).nonzero()[:, 0]
            bands[band] = inf
            wanted = min(float(error[band].norm()) / _BLOCK_NOISE, _MOST_BLOCKS) ** 2
            for rows in band.chunk(
                max(1, ceil(min(wanted, _MOST_BLOCKS, len(band) / _MOST_BLOCKS)))
            ):
                size = abs(self.difference(probe, rows, self.apply(self.weights_of(probe, rows))))
                yield Residual(rows, size, float(error[rows].norm()))

    def weights_of(self, probe: Probe, rows: Tensor) -> Tensor:
        """A probe's weights on some rows, smaller where the faults that are sought are larger."""
        weights = self.source.zeros()
        weights[rows] = probe.weights[rows] * (probe.least / probe.unit[rows])
        return weights

    @staticmethod
    def difference(probe: Probe, rows: Tensor, gradient: Tensor) -> float:
        """The residual of some rows, from the gradient of their `weights_of`."""
        numerical = probe.weights[rows].dot(probe.estimate.slope[rows] / probe.unit[rows])
        return float((_dot(gradient, probe.direction) / probe.least - numerical).nan_to_num(inf))

    def row(self, position: int) -> Tensor:
        __tracebackhide__ = True
        left_out = self.differences.left_out
        if left_out is not None and left_out[position]:
            return self.target.zeros()
        return self._reverse.row(position)

    def along(self, row: int) -> Callable[[Tensor], float]:
        gradient = self.row(row)
        return lambda direction: float(_dot(gradient, direction))

    def entries(self, rows: range, columns: range) -> Tensor:
        __tracebackhide__ = True
        found = self.subject.value.new_empty((len(rows), len(columns)))
        for row in with_progress(rows, "backward passes"):
            entries = self.row(row).narrow(0, columns.start, len(columns))
            found.select(0, row - rows.start).copy_(entries)
        return found

    def times(self, matrix: Tensor, vector: Tensor, columns: range) -> tuple[Tensor, range]:
        return vector @ matrix, columns

    def modulus(self, block: Tensor, rows: Tensor, width: int) -> Tensor:
        if width == 1:
            return block.abs()
        return block[:, 0::2].hypot(block[:, 1::2]).repeat_interleave(2, 1)

    def cells(self, row: int, column: int) -> list[tuple[int, int]]:
        return [(row, each) for each in self.target.place(column).positions]

    def by_rows(self) -> "ByRows":
        return self

    @once
    def _first(self) -> tuple[Tensor, Tensor]:
        __tracebackhide__ = True
        weights, gradient = self._reverse.first
        return weights, gradient if self.differences.left_out is None else self.apply(weights)


def _dot(gradient: Tensor, direction: Tensor) -> Tensor:
    """A NaN counts only for an input that moves."""
    product = gradient.dot(direction)
    return gradient.where(direction != 0, 0).dot(direction) if product.isnan() else product
