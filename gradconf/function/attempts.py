"""Running the function in circumstances that the user did not choose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from gradconf.function.interruptions import is_interruption

Result = TypeVar("Result")


def attempt(action: Callable[..., Result], *arguments: Any) -> Result | Exception:
    """The result, or the error if that is the function's own and not the machine's."""
    __tracebackhide__ = True
    try:
        return action(*arguments)
    except Exception as error:
        if is_interruption(error):
            raise
        return error


@contextmanager
def overriding(thing: object, name: str, value: object) -> Iterator[None]:
    """Give one of our own objects another attribute or method for a while."""
    own = vars(thing)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
