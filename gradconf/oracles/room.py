"""How far each input may move without leaving the function's domain."""

from math import inf

import torch
from torch import Tensor

from gradconf.function.once import once
from gradconf.function.space import Space, largest
from gradconf.oracles.precision import TORCH_STEP, Precision

# Domains end at 0 and at +-1 far more often than anywhere else: roots, logarithms, probabilities,
# inverse sines. Past such an edge an iteration may never end, or a device may assert.
_EDGES = (-1.0, 0.0, 1.0)
_SHORT_OF_THE_EDGE = 7 / 8  # the edge itself is often outside too

# A float64 tensor of this size that lies on both sides of an edge, in each of its slices of this
# length or more, is taken not to end there, and may cross by the widest step of a quick probe.
# Among so many elements some are always near an edge, and would double the work of each check.
_LARGE, _TELLING_SLICE, _CROSSING = 2**11, 32, 2.0**-5


class Room:
    """A set `eps` is the room of every input. An input that lies on an edge may go either way."""

    def __init__(
        self, inputs: Space, point: Tensor, precision: Precision, eps: float | None
    ) -> None:
        self._inputs = inputs
        self._point = point
        self._precision = precision
        self.eps = eps

    @once
    def up(self) -> Tensor:
        return self._to_an_edge(1)

    @once
    def down(self) -> Tensor:
        return self._to_an_edge(-1)

    @once
    def either_way(self) -> Tensor:
        return torch.minimum(self.up, self.down)

    @once
    def away(self) -> Tensor:
        """For each input, the sign of the side with more room."""
        return (self.up >= self.down).double().mul_(2).sub_(1)

    @once
    def scales(self) -> Tensor:
        """For each input a power of two, at least one, that keeps a step from vanishing in it."""
        if self.eps is not None or largest(self._point) <= self._precision.felt_up_to:
            return self._point.new_ones(1).expand_as(self._point)
        size = self._point.abs().nan_to_num_(0, 0, 0).div_(self._precision.felt_up_to)
        return size.clamp_(min=1).log2_().floor_().exp2_()

    def cramped(self, step: float, columns: range) -> Tensor | None:
        """Those of these inputs that may not take this step to both sides, if there are any."""
        if self.eps is not None or step <= TORCH_STEP or step <= self.least:
            return None
        found = self.either_way < step
        found[: columns.start], found[columns.stop :] = False, False
        return found if found.any() else None

    def to_one_side(self, direction: Tensor, cramped: Tensor) -> Tensor:
        """A direction in which only the cramped inputs move, each away from its edge."""
        return direction.abs().mul_(self.away).mul_(cramped)

    def reach(self, direction: Tensor, *, both_ways: bool) -> float:
        """The largest multiple of a direction that may be added to the inputs."""
        if both_ways:
            strain = largest(direction / self.either_way)
        else:
            strain = max(float((direction / self.up).max()), -float((direction / self.down).min()))
        return 1 / strain if strain else inf

    def fitted(self, direction: Tensor, reach: float, *, both_ways: bool) -> Tensor:
        """The direction, shortened for each input that has too little room for `reach`."""
        up, down = (self.either_way, self.either_way) if both_ways else (self.up, self.down)
        return torch.maximum(torch.minimum(direction, up / reach), down / -reach)

    @once
    def least(self) -> float:
        """The room of the most cramped input, or a little less. It is cheap to find."""
        inputs, point = self._inputs, self._point
        if inputs.size >= _LARGE:
            parts = zip(inputs.parts, self._straddled, strict=True)
            minding = [inputs.of(part, point) for part, edges in parts if len(edges) < len(_EDGES)]
            point = torch.cat([*minding, point.new_zeros(1)])
        distance = point.round().clamp_(_EDGES[0], _EDGES[-1]).sub_(point).abs_()
        least = float(distance.min()) or float(distance.masked_fill_(distance == 0, 1).min())
        return max(TORCH_STEP, min(_SHORT_OF_THE_EDGE * least, _CROSSING))

    @once
    def _straddled(self) -> list[set[float]]:
        """For each input, the edges that its own elements show to be none."""
        found = []
        for part in self._inputs.parts:
            low, high = inf, -inf
            if part.size >= _LARGE and self._precision.is_double:
                values = self._inputs.of(part, self._point).view(*part.shape, -1)
                low, high = map(float, values.aminmax())
                for axis, length in enumerate(part.shape):
                    if length > 1 and part.size // length >= _TELLING_SLICE:
                        others = [each for each in range(values.dim()) if each != axis]
                        low = max(low, float(values.amin(others).max()))
                        high = min(high, float(values.amax(others).min()))
            found.append({edge for edge in _EDGES if low < edge < high})
        return found

    def _to_an_edge(self, side: int) -> Tensor:
        if self.eps is not None:
            return torch.full_like(self._point, self.eps)
        point = self._point * side
        above = point.floor().add_(1).clamp_(min=_EDGES[0])
        above.masked_fill_(above > _EDGES[-1], inf)
        room = (above - point).mul_(_SHORT_OF_THE_EDGE).nan_to_num_(inf, inf).clamp_(TORCH_STEP)
        for part, straddled in zip(self._inputs.parts, self._straddled, strict=True):
            own, nearest = self._inputs.of(part, room), self._inputs.of(part, above)
            if len(straddled) == len(_EDGES):
                own.clamp_(min=_CROSSING)
                continue
            for edge in straddled:
                own.masked_fill_((nearest == side * edge) & (own < _CROSSING), _CROSSING)
        return room
