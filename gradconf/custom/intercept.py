"""Standing between every `Function.apply` and autograd.

`Function.apply` ends in `super().apply`, which is looked up at each call. A method on its base
class therefore also sees an `apply` that was bound long before, as in `silu = Silu.apply`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch.autograd.function import _SingleLevelFunction

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # a class, and its arguments
Handler = Callable[[Apply, Any, tuple[Any, ...], dict[str, Any]], Any]  # first, how to go on

# Set while a gradient check runs. It holds the Functions that a watch has seen in this check.
checking: ContextVar[set[object] | None] = ContextVar("gradconf_checking", default=None)

_lock = threading.Lock()
_handlers: list[Handler] = []


def _autograds(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    base: Any = super(_SingleLevelFunction, cls)
    return base.apply(*args, **kwargs)


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Hand every call of a Function, in any thread, to `handler`."""
    with _lock:
        _handlers.append(handler)
        _install()
    try:
        yield
    finally:
        with _lock:
            _handlers.remove(handler)
            _install()


def _install() -> None:
    if not _handlers:
        delattr(_SingleLevelFunction, "apply")
        return
    chain: Apply = _autograds
    for handler in _handlers:
        chain = partial(handler, chain)

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return chain(cls, args, kwargs)

    setattr(_SingleLevelFunction, "apply", classmethod(apply))  # noqa: B010 (absent from its type)
