"""The function's changes around the inputs: what all finite differences of one call share."""

from collections.abc import Sequence
from functools import cache, partial
from math import inf, sqrt

import torch
from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.function.once import once
from gradconf.function.space import Space, largest
from gradconf.function.subject import Subject
from gradconf.oracles.casts import CastWatcher, InnerRounding, inner_rounding
from gradconf.oracles.hidden_casts import rounded_outputs
from gradconf.oracles.precision import TORCH_STEP, Precision, precision_of
from gradconf.oracles.room import Room
from gradconf.oracles.stencils import exact_weights

# Inner rounding counts once it is this many times that of the outputs: a long sum has as much.
_NOTICED = 1000


class Differences:
    """`eps` is the step that someone set, which no difference passes."""

    def __init__(self, subject: Subject, eps: float | None) -> None:
        self.subject = subject
        self.eps = eps
        self.own = precision_of(subject.dtype)  # of the inputs and outputs
        self.precision: Precision = self.own  # of the coarsest term, once that is known
        self.inner: InnerRounding | None = None
        self.room = Room(subject.inputs, subject.point, self.own, eps)
        self.left_out: Tensor | None = None  # outputs that are infinite, as masked logits are
        self.magnitude = sqrt(subject.value.dot(subject.value))
        if not self.magnitude < inf and (infinite := subject.value.isinf()).any():
            self.left_out = infinite
            self.magnitude = float(subject.value[~infinite].norm())
        self.stairs = [0.0] * len(subject.outputs.parts)  # the highest that each has shown so far
        self.left_torch = False  # known with `precision`
        self._is_watched = False

    @property
    def first_reach(self) -> float:
        return self.precision.first_reach if self.eps is None else self.eps

    @property
    def has_one_step(self) -> bool:
        """Whether a single difference can be trusted: in float64, or at a set `eps`."""
        return self.precision.is_double or self.eps is not None

    @once
    def spacing(self) -> Tensor:
        """For each output, the gap between the numbers near it."""
        return self.subject.value.abs().nan_to_num_(0, 0, 0).mul_(self.own.roundoff)

    @once
    def input_size(self) -> float:
        return max(1.0, largest(self.subject.point.nan_to_num(0, 0, 0)))

    @once
    def largest_spacing(self) -> Tensor:
        """For each row, that of its output's largest element."""
        outputs = self.subject.outputs
        return for_rows(
            outputs, [largest(outputs.of(part, self.spacing)) for part in outputs.parts]
        )

    def changes(
        self, direction: Tensor, steps: Sequence[float], rows: Tensor | None = None
    ) -> list[Tensor]:
        """The values at each step less those at the inputs. NaN where the function refuses."""
        __tracebackhide__ = True
        subject = self.subject
        watcher = None if self._is_watched else CastWatcher(subject.dtype)
        self._is_watched = True
        keep = partial(self._change, rows)
        changes = subject.around(direction, steps, watcher and watcher.watching(), keep)
        if watcher:
            self.left_torch = watcher.left_torch
            if watcher.casts:
                self._note(self._seen_rounding())
            is_opaque = self.left_torch or subject.binding.functions
            if is_opaque and self.precision.is_double:
                self._note(rounded_outputs(subject, self.room))
        return changes

    def look_for_casts(self) -> None:
        """Make `precision` final. The first difference does so without an evaluation of its own."""
        if not self._is_watched:
            self.changes(self.subject.inputs.zeros(), (0,))

    def slope(self, direction: Tensor, nodes: tuple[float, ...], reach: float) -> Tensor:
        """One difference, without an estimate of its error."""
        __tracebackhide__ = True
        return combine(self.changes(direction, [node * reach for node in nodes]), nodes, reach)

    def infinite_by_accident(self) -> int | None:
        """An infinite output that does not stay so nearby. Masked logits do, beside finite ones."""
        assert self.left_out is not None
        direction = Draws(self.subject.inputs.device).vector(self.subject.inputs.size)
        moves = self.slope(direction, (1, -1), min(TORCH_STEP, self.eps or inf)) != 0
        found = self.left_out & (moves | self.left_out.all())
        return int(found.nonzero()[0]) if found.any() else None

    def central(self, column: int, eps: float) -> Tensor:
        """Torch's difference for one input, over the step that was really taken."""
        __tracebackhide__ = True
        inputs = self.subject.inputs
        ahead, behind = self.changes(inputs.unit(column), (eps, -eps))
        at = float(self.subject.point[column])
        dtype = inputs.parts[inputs.part_at(column)].dtype.to_real()
        ends = [at + eps, at - eps]
        if dtype is not torch.float64:
            ends = torch.tensor(ends, dtype=dtype, device="cpu").tolist()
        return ahead.sub_(behind).div_(ends[0] - ends[1] if abs(at) < inf else 2 * eps)

    def _change(self, rows: Tensor | None, value: Tensor) -> Tensor:
        start, left_out = self.subject.value, self.left_out
        if rows is not None:
            value, start = value[rows], start[rows]
            left_out = None if left_out is None else left_out[rows]
        change = value - start
        return change if left_out is None else change.masked_fill_(left_out & (value == start), 0)

    def _seen_rounding(self) -> InnerRounding | None:
        subject = self.subject
        direction = Draws(subject.inputs.device).vector(subject.inputs.size) * self.room.scales
        reach = min(self.first_reach, self.own.first_reach)
        direction = self.room.fitted(direction, reach, both_ways=False)
        return inner_rounding(subject, direction, reach)

    def _note(self, found: InnerRounding | None) -> None:
        subject = self.subject
        if found is not None and (found.noise > _NOTICED * self.spacing).any():
            self.inner, self.precision = found, precision_of(found.dtype)
            self.room = Room(subject.inputs, subject.point, self.precision, self.eps)


def combine(
    changes: list[Tensor], nodes: tuple[float, ...], reach: float, power: int = 1
) -> Tensor:
    """The slope of the polynomial through these changes, or a higher term's share in a secant."""
    first, *others = exact_weights(nodes, power)
    slope = changes[0] * (first / reach)
    for change, weight in zip(changes[1:], others, strict=True):
        slope.add_(change, alpha=weight / reach)
    return slope


@cache
def noise_gain(nodes: tuple[float, ...]) -> float:
    """How much of the values' rounding gets into `combine`, at a reach of one."""
    weights = exact_weights(nodes)
    return sqrt(sum(weights) ** 2 + sum(each**2 for each in weights))


def for_rows(outputs: Space, values: list[float]) -> Tensor:
    """From a value for each output, one for each row."""
    each = outputs.zeros(0).new_tensor(values)
    if len(values) == 1:
        return each.expand(outputs.size)
    sizes = torch.tensor([part.size for part in outputs.parts], device=each.device)
    return each.repeat_interleave(sizes)
