"""The operation whose backward first made a gradient NaN or infinite."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite
from typing import Any

from torch import Tensor

from gradconf.culprit.tap import Tap, at, name_of, users_line
from gradconf.culprit.witness import Witness
from gradconf.custom.identity import identify
from gradconf.custom.intercept import Apply
from gradconf.function import tree
from gradconf.function.space import dense

_MOST_ORIGINS = 16  # each takes a forward and a backward pass

Gradients = Sequence[Tensor | None]


def origin_of_nan(witness: Witness) -> str | None:
    """A later `where` or mask may drop a NaN, so an origin must spoil the gradient alone."""
    cleaned = _Cleaning(None)
    if not isfinite(witness.by_autograd(cleaned)):
        return None
    origins = list(cleaned.origins)[:_MOST_ORIGINS]
    return next((o for o in origins if not isfinite(witness.by_autograd(_Cleaning(o)))), None)


class _Cleaning(Tap):
    """Replaces what is not finite by zero as soon as any step but `spared` makes it."""

    def __init__(self, spared: str | None) -> None:
        super().__init__()
        self.origins: dict[str, None] = {}  # in the order of the backward pass
        self._spared = spared
        self._seen: set[Any] = set()

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._follow((args, kwargs), None)
        result = func(*args, **kwargs)
        line = users_line()
        self._follow((result, args[:1]), lambda: name_of(func) + at(line))
        return result

    def applied(self, go_on: Apply, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = go_on(cls, args, kwargs)
        if identity := identify(cls):
            self._follow(result, lambda: identity.label)
        return result

    def _follow(self, tensors: object, label: Callable[[], str] | None) -> None:
        """Hook the nodes that are new. Without a label they are older than this evaluation."""
        waiting = [each.grad_fn for each in tree.tensors_in(tensors, "").values()]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._seen and node.next_functions:
                self._seen.add(node)
                waiting += [following for following, _ in node.next_functions]
                if label is not None:
                    node.register_hook(partial(self._clean, label))

    def _clean(
        self, label: Callable[[], str], returned: Gradients, given: Gradients
    ) -> Gradients | None:
        if _are_finite(returned) or not _are_finite(given) or label() == self._spared:
            return None
        self.origins[label()] = None
        return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in returned)


def _are_finite(gradients: Gradients) -> bool:
    return all(each is None or bool(dense(each).isfinite().all()) for each in gradients)
