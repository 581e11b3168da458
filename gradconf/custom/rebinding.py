"""Where `Function.apply` is compiled code, one that was bound earlier never looks anything up.

So the variables that hold one, as after `silu = Silu.apply`, get a stand-in for a while.
"""

import gc
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from operator import getitem, setitem
from types import BuiltinMethodType, CellType, MethodType
from typing import Any

from torch.autograd import Function

IS_COMPILED = not isinstance(vars(Function)["apply"], classmethod)


def looked_up_late(func: Any) -> Any:
    """`func`, or if that is a compiled `apply`, one that is looked up at each call."""
    return MethodType(apply, func.__self__) if _is_compiled_apply(func) else func


def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Past an `apply` of the class's own, which has prepared these arguments already."""
    __tracebackhide__ = True
    return vars(Function)["apply"].__get__(None, cls)(*args, **kwargs)


def rebind(functions: Collection[type] | None, undo: ExitStack) -> None:
    """In modules, closures, attributes, dicts and lists. `None` stands for all Functions.

    It takes two searches of all objects, each in proportion to the number that are sought.
    """
    sought = [*(_subclasses(Function) if functions is None else functions)]
    bound = [*filter(_is_compiled_apply, gc.get_referrers(*sought) if sought else ())]
    for holder in gc.get_referrers(*bound) if bound else ():
        kind = type(holder)
        if kind is CellType:
            _replace(setattr, holder, "cell_contents", holder.cell_contents, undo)
            continue
        if kind not in (dict, list) and kind.__dictoffset__ and not issubclass(kind, type):
            holder = object.__getattribute__(holder, "__dict__")
        # The table of a class must not be written to directly.
        if holder is not bound and isinstance(holder, list | dict) and not _is_of_a_class(holder):
            for key, value in [
                *(holder.items() if isinstance(holder, dict) else enumerate(holder))
            ]:
                _replace(setitem, holder, key, value, undo)


def _replace(write: Any, holder: Any, key: Any, value: Any, undo: ExitStack) -> None:
    if not _is_compiled_apply(value):
        return
    write(holder, key, stand_in := looked_up_late(value))

    def put_back() -> None:
        read = getattr if write is setattr else getitem
        with suppress(LookupError, ValueError):  # the program may have moved on
            if read(holder, key) is stand_in:
                write(holder, key, value)

    undo.callback(put_back)


def _is_of_a_class(table: Any) -> bool:
    return isinstance(table, dict) and "__module__" in table and "__doc__" in table


def _is_compiled_apply(thing: object) -> bool:
    return (
        type(thing) is BuiltinMethodType
        and thing.__name__ == "apply"
        and isinstance(thing.__self__, type(Function))
    )


def _subclasses(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
