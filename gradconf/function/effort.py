"""Ending a forward pass that runs away, as a solver's does when it meets a singularity.

Nothing can interrupt compiled code, but a solver returns to the module that defines its equation.
Counting those calls gives the same outcome on every machine, which a clock would not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from threading import get_ident
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from gradconf.function.binding import Binding

# An adaptive solver takes a few times as many steps at a nearby point. The floor is for one that
# took almost none, since the user's point was a fixed point.
_FACTOR, _FLOOR = 10, 1000


class RunawayError(Exception):
    """Like any error of the function, it marks the edge of the domain."""


def most_after(usual: int) -> int:
    """The steps that a run may take, given those of the usual one."""
    return _FACTOR * usual + _FLOOR


Limit = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextmanager
def limiting(binding: Binding) -> Iterator[Limit]:
    """A wrapper that holds a function to a multiple of the module calls at the present inputs."""
    __tracebackhide__ = True
    if not binding.modules.ran:
        yield lambda func: func
        return
    effort = _Effort()
    with register_module_forward_pre_hook(effort.count):
        effort.around(binding.call)(binding.tensors)
        effort.most = most_after(effort.calls)
        yield effort.around


class _Effort:
    calls = 0
    most = inf
    _thread: int | None = None  # while the function runs

    def around(self, func: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._thread, self.calls = get_ident(), 0
            try:
                return func(*args, **kwargs)
            finally:
                self._thread = None

        return counted

    def count(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and get_ident() == self._thread:
            self.calls += 1
            if self.calls > self.most:
                raise RunawayError(f"the function called its modules {self.calls:,} times")
