"""Wrapping any kind of function so that frames are in force while, and only while, it runs."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from functools import update_wrapper
from types import FunctionType
from typing import Any

import wrapt

from gradconf.config import stack
from gradconf.config.stack import Frame

# Given the instance and the arguments of a call, opens the frames for it.
Opener = Callable[[object, tuple[Any, ...], dict[str, Any]], list[Frame]]
Around = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class _LikeAFunction:
    """Functions copy as themselves and pickle by name; wrapt's proxies refuse both."""

    __slots__ = ()  # a `__dict__` of its own would hide the function's from `functools.wraps`

    def __copy__(self) -> object:
        return self

    def __deepcopy__(self, memo: object) -> object:
        return self

    def __reduce_ex__(self: Any, protocol: object) -> Any:
        if self._self_instance is not None:
            return getattr, (self._self_instance, self.__name__)
        return self.__qualname__


class _BoundWrapper(_LikeAFunction, wrapt.BoundFunctionWrapper[..., Any]):
    pass


class _Wrapper(_LikeAFunction, wrapt.FunctionWrapper[..., Any]):
    __bound_function_wrapper__ = _BoundWrapper


def wrap(function: Any, around: Around, scope: object = None) -> Any:
    """Wrap a copy of `function`, and list `scope` on it for test runners to find."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(wrap(function.__func__, around, scope))
    if is_fixture(function) or not callable(function) or hasattr(function, "testcases"):
        raise TypeError(
            f"gradconf cannot decorate {type(function).__name__} objects. Put its decorator "
            "directly on the function, underneath pytest.fixture, parameters, property and the like"
        )
    copy = copy_function(function)
    if scope is not None:
        copy._gradconf_scopes = (scope, *scopes_on(function))
    return _Wrapper(copy, around)


def scopes_on(function: object) -> tuple[Any, ...]:
    """The gradconf decorators of a function, outermost first."""
    return getattr(function, "_gradconf_scopes", ())


def class_scopes(cls: type | None) -> list[Any]:
    """The scopes of a class and its bases, lowest first."""
    bases = reversed(cls.__mro__) if cls else ()
    found = [scope for base in bases for scope in vars(base).get("_gradconf_class_scopes", ())]
    # The mixin's strictness lies under every decorator, wherever the mixin is listed.
    return [*getattr(cls, "_gradconf_base_scopes", ()), *found]


def is_fixture(function: object) -> bool:
    markers = ("_fixture_function_marker", "_pytestfixturefunction")  # from and before pytest 8.4
    return any(hasattr(function, marker) for marker in markers)


def copy_function(function: Any) -> Any:
    """Attributes set on a proxy land on what it wraps, which must not be the user's function."""
    if type(function) is _Wrapper:
        return _Wrapper(copy_function(function.__wrapped__), function._self_wrapper)
    if type(function) is not FunctionType:
        return update_wrapper(lambda *args, **kwargs: function(*args, **kwargs), function)
    copy: Any = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function).__wrapped__ = getattr(function, "__wrapped__", function)
    if hasattr(function, "pytestmark"):
        copy.pytestmark = list(function.pytestmark)
    return copy


class _Activation:
    """The frames of one call, with the blocks that it holds open while it is suspended."""

    def __init__(self, opened: list[Frame]) -> None:
        self._opened = opened
        test = stack.running_test()
        # A test's own decorators go where its threads see them.
        self._shared = bool(test and opened and all(f.owner in test.decorators for f in opened))
        if test and self._shared:
            test.frames += opened
        self.held = () if self._shared else tuple(opened)

    def __enter__(self) -> "_Activation":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        __tracebackhide__ = True
        for frame in self._opened:
            frame.closed = self._shared or frame.shared
        if error_type is None:
            for frame in reversed(self._opened):
                frame.finish()


class _Resumed:
    """One stretch in which a call runs. A class, as `contextmanager` doubles a decorator's cost."""

    def __init__(self, call: _Activation) -> None:
        self._call = call

    def __enter__(self) -> None:
        self._outer = stack.blocks.get()
        stack.blocks.set(self._outer + self._call.held)

    def __exit__(self, *details: object) -> None:
        outer, inner = self._outer, stack.blocks.get()
        if inner != outer + self._call.held:  # the call opened or closed a block
            self._call.held = tuple(frame for frame in inner if frame not in outer)
            outer = tuple(frame for frame in outer if frame in inner)
        stack.blocks.set(outer)


def scoped(function: Any, opener: Opener) -> Around:
    """The wrapper that suits the kind of `function`."""

    def plain(wrapped: Any, instance: object, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _Activation(opener(instance, args, kwargs)) as call, _Resumed(call):
            return wrapped(*args, **kwargs)

    async def coroutine(wrapped: Any, instance: object, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _Activation(opener(instance, args, kwargs)) as call, _Resumed(call):
            return await wrapped(*args, **kwargs)

    def generator(
        wrapped: Any, instance: object, args: Any, kwargs: Any
    ) -> Generator[Any, Any, Any]:
        with _Activation(opener(instance, args, kwargs)) as call:
            inner = wrapped(*args, **kwargs)
            resume, argument = inner.send, None
            while True:
                try:
                    with _Resumed(call):
                        item = resume(argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = inner.send, (yield item)
                except BaseException as error:
                    resume, argument = inner.throw, error

    async def async_generator(
        wrapped: Any, instance: object, args: Any, kwargs: Any
    ) -> AsyncGenerator[Any, Any]:
        with _Activation(opener(instance, args, kwargs)) as call:
            inner = wrapped(*args, **kwargs)
            resume, argument = inner.asend, None
            while True:
                try:
                    with _Resumed(call):
                        item = await resume(argument)
                except StopAsyncIteration:
                    return
                try:
                    resume, argument = inner.asend, (yield item)
                except BaseException as error:
                    resume, argument = inner.athrow, error

    function = getattr(function, "__func__", function)
    if inspect.iscoroutinefunction(function):
        return coroutine
    if inspect.isasyncgenfunction(function):
        return async_generator
    return generator if inspect.isgeneratorfunction(function) else plain
