"""The tensors that an object of any kind keeps alive."""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType

from torch import Tensor

from gradconf.function.tree import PLAIN

_DEEPEST = 6  # references; enough for a list of tensors in an object that a closure holds


def tensors_behind(value: object) -> Iterator[Tensor]:
    level, seen = [value], set()
    for _ in range(_DEEPEST + 1):
        following: list[object] = []
        for each in level:
            if type(each) in PLAIN or id(each) in seen or isinstance(each, type | ModuleType):
                continue
            seen.add(id(each))
            if isinstance(each, Tensor):
                yield each
            elif isinstance(each, FunctionType):  # whose globals are not the call's
                following += each.__closure__ or ()
            else:
                following += gc.get_referents(each)
        level = following
