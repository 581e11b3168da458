"""Finding where a function uses the conventions, and putting their stand-ins there."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.culprit.conventions import CONVENTIONS, Arguments, Convention
from gradconf.culprit.tap import Line, Tap, at, users_line
from gradconf.custom.intercept import Apply
from gradconf.function import tree
from gradconf.function.space import is_float


class Use(NamedTuple):
    convention: Convention
    line: Line | None
    is_inner: bool  # in the forward of a custom Function

    @property
    def label(self) -> str:
        return self.convention.name + at(self.line)


class StandIns(Tap):
    """Lists where conventions are used, and replaces `chosen`. First evaluate at the inputs."""

    def __init__(self, chosen: Collection[Use] = ()) -> None:
        super().__init__()
        self.uses: dict[Use, None] = {}
        self.misused: set[Use] = set()
        self._chosen = chosen
        self._replaced: dict[int, bool] = {}  # by the number of the call in an evaluation
        self._held: dict[int, Any] = {}
        self._function_matters = False  # the latest custom Function is part of the graph

    def begin(self) -> None:
        self._count = 0

    def operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return self._run(func, func, args, kwargs)

    def inner_operation(self, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        return self._run(func, func, args, kwargs, is_inner=True)

    def applied(self, go_on: Apply, cls: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
        self._function_matters = _is_in_the_graph(_floats(args, kwargs))
        return self._run(cls, lambda *given, **named: go_on(cls, given, named), args, kwargs)

    def _run(
        self, key: Any, func: Any, args: Arguments, kwargs: dict[str, Any], is_inner: bool = False
    ) -> Any:
        if (convention := CONVENTIONS.get(key)) is None:
            return func(*args, **kwargs)
        number = self._count = self._count + 1
        if number not in self._replaced:
            use = Use(convention, users_line(), is_inner)
            self._replaced[number] = self._note(use, _floats(args, kwargs)) and use in self._chosen
        if not self._replaced[number]:
            return func(*args, **kwargs)
        stand_in = partial(convention.stand_in, partial(self._hold, number), func)
        if not is_inner or torch.is_grad_enabled():
            return stand_in(args, kwargs)
        # A stand-in learns from autograd how its output moves, and here that is off.
        first, given = _floats(args, kwargs)[0], tree.tensors_in((args, kwargs), "").values()
        leaves = (each.detach().requires_grad_(each is first) for each in given)
        with torch.enable_grad():
            result = stand_in(*tree.replace((args, kwargs), leaves))
        return tree.replace(result, (e.detach() for e in tree.tensors_in(result, "").values()))

    def _note(self, use: Use, floats: list[Tensor]) -> bool:
        """Returns whether this call bears on the gradient."""
        if not (self._function_matters and floats if use.is_inner else _is_in_the_graph(floats)):
            return False
        self.uses[use] = None
        # What is wrong with an input itself is the test's doing, and not the function's.
        demand, source = use.convention.demand, floats[0]._base
        source = floats[0] if source is None else source
        if demand and not source.is_leaf and not demand.is_met(floats[0].detach()):
            self.misused.add(use)
        return True

    def _hold(self, number: int, make: Callable[[], Any]) -> Any:
        if number not in self._held:
            self._held[number] = make()
        return self._held[number]


def _floats(args: Arguments, kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in tree.tensors_in((args, kwargs), "").values() if is_float(each)]


def _is_in_the_graph(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
