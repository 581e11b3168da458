"""Standing between every `Function.apply` and autograd.

`Function.apply` ends in `super().apply`, which is looked up at each call. A method on its base
class therefore also sees an `apply` that was bound long before, as in `silu = Silu.apply`.
Newer versions of torch have no such step, so there `Function.apply` itself is replaced.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from inspect import signature
from typing import Any

from torch.autograd.function import Function, _SingleLevelFunction

from gradconf.custom.rebinding import IS_COMPILED, rebind

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # a class, and its arguments
Handler = Callable[[Apply, Any, tuple[Any, ...], dict[str, Any]], Any]  # first, how to go on

# Set while a gradient check runs. It holds the Functions that a watch has seen in this check.
checking: ContextVar[set[object] | None] = ContextVar("gradconf_checking", default=None)

_lock = threading.Lock()
_handlers: list[Handler] = []
_rebound = ExitStack()
_OWNER = Function if IS_COMPILED else _SingleLevelFunction
_OWN = vars(_OWNER).get("apply")


def _autograds(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    base: Any = super(_SingleLevelFunction, cls)
    return base.apply(*args, **kwargs)


@contextmanager
def intercepting(handler: Handler, functions: Collection[type] | None = None) -> Iterator[None]:
    """Hand every call of a Function, in any thread, to `handler`. Only `functions` matter."""
    with _lock:
        if IS_COMPILED and not _handlers:
            rebind(functions, _rebound)
        _handlers.append(handler)
        _install()
    try:
        yield
    finally:
        with _lock:
            _handlers.remove(handler)
            _install()


def kept_ready(functions: Collection[type]) -> AbstractContextManager[None]:
    """For a block that intercepts many times, since the first time is slow on newer versions."""
    if not IS_COMPILED:
        return nullcontext()
    return intercepting(lambda go_on, *call: go_on(*call), functions)


def _install() -> None:
    if not _handlers:
        _rebound.close()
        delattr(_OWNER, "apply") if _OWN is None else setattr(_OWNER, "apply", _OWN)
        return
    chain: Apply = _autograds
    for handler in _handlers:
        chain = partial(handler, chain)

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if IS_COMPILED and kwargs:  # which older versions have put in their places by now
            context = [None] * (cls.setup_context is Function.setup_context)
            bound = signature(cls.forward).bind(*context, *args, **kwargs)
            args, kwargs = bound.args[len(context) :], bound.kwargs
        return chain(cls, args, kwargs)

    setattr(_OWNER, "apply", classmethod(apply))  # noqa: B010 (absent from its type)
