"""The calls of custom Functions in an evaluation, and each one's share of a mismatch.

A right backward gives its inputs a gradient h, from the gradient g of its outputs, such that h.dx
equals g.dy when the function's inputs move. Summed over a graph, h.dx - g.dy is the whole mismatch,
so one backward pass and one finite difference divide it among all calls.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradconf.culprit.tap import Tap
from gradconf.custom.identity import Identity, identify
from gradconf.custom.intercept import Apply
from gradconf.custom.recorded import Recorded, record
from gradconf.function.space import dense


@dataclass
class Applied:
    identity: Identity
    recorded: Recorded
    given: Sequence[Tensor | None] = ()  # the gradients of its outputs; none if backward never ran
    returned: Sequence[Tensor | None] = ()
    products: list[float] = field(default_factory=list)  # h.x - g.y at each later evaluation

    def share(self, step: float) -> float:
        """After evaluations one step ahead and one step behind."""
        return (self.products[-2] - self.products[-1]) / (2 * step) if self.products[1:] else 0.0

    def listen(self, node: Any) -> None:
        node.register_prehook(lambda given: setattr(self, "given", _copies(given)))
        node.register_hook(lambda returned, _: setattr(self, "returned", _copies(returned)))


class Functions(Tap):
    """The first evaluation records the calls, and later ones measure them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[tuple[Identity, int], Applied] = {}
        self._identify = cache(identify)
        self._evaluations = 0

    def shares(self, step: float) -> dict[Identity, float]:
        shares: dict[Identity, float] = defaultdict(float)
        for each in self.calls.values():
            shares[each.identity] += each.share(step)
        return shares

    def begin(self) -> None:
        self._evaluations += 1
        self._counts: Counter[Identity] = Counter()

    def applied(self, go_on: Apply, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [each for each in args if isinstance(each, Tensor)]
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        if not needs_gradient or (identity := self._identify(cls)) is None:
            return go_on(cls, args, kwargs)
        self._counts[identity] += 1
        key = identity, self._counts[identity]
        if self._evaluations == 1:
            self.calls[key] = call = Applied(identity, record(cls, identity, args, kwargs))
            result = go_on(cls, args, kwargs)
            nodes = [getattr(each, "grad_fn", None) for each in _as_tuple(result)]
            for node in dict.fromkeys(each for each in nodes if hasattr(each, "_forward_cls")):
                call.listen(node)
            return result
        if key not in self.calls:
            return go_on(cls, args, kwargs)
        call = self.calls[key]
        before = _product(call.returned, inputs)
        result = go_on(cls, args, kwargs)
        call.products.append(before - _product(call.given, _as_tuple(result)))
        return result


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _copies(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else dense(each).clone() for each in gradients]


def _product(gradients: Sequence[Tensor | None], values: Sequence[Any]) -> float:
    total = 0.0
    for gradient, value in zip(gradients, values, strict=False):
        if gradient is not None and isinstance(value, Tensor):
            wide = torch.complex128 if value.is_complex() else torch.float64
            terms = gradient.to("cpu", wide).conj() * dense(value).to("cpu", wide)
            total += float(terms.real.nan_to_num(0, 0, 0).sum())  # a masked logit stays infinite
    return total
