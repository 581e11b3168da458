"""One module for each check, named after it, with a function `run(call)` that raises on failure."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradconf.call import Call

# These apply to a function, and not to its backward pass.
FIRST_ORDER_ONLY = frozenset(("second_order", "autocast", "func", "compile"))


@cache
def load(check: str) -> "Callable[[Call], None]":
    run: Callable[[Call], None] = import_module(f"{__name__}.{check}").run
    return run
