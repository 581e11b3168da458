"""Whether custom operators do what their schemas and their fake implementations say."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradconf.failure import Cause, failure
from gradconf.function import tree
from gradconf.function.attempts import attempt
from gradconf.function.layouts import copy_with_strides
from gradconf.function.unsupported import summary

_STOCK = ("aten", "prims", "prim")  # the namespaces that opcheck's own comparison leaves out
# For each of opcheck's tests: how it words a mismatch, the cause, the headline and the advice.
# Any other error, such as a missing fake, is for the compiler to raise.
_TESTS: dict[str, tuple[str, Cause, str, str]] = {
    "test_schema": (
        r"not defined (to alias|as mutable)|alias unexpectedly",
        "mutation",
        "{} writes to a tensor, or returns an alias, that its schema does not declare",
        "The compiler reorders calls and reuses memory by the schema. Declare it, or clone.",
    ),
    "test_faketensor": (
        r"on FakeTensor and concrete Tensors",
        "wrong_output",
        "the fake implementation of {} describes another output than the real one gives",
        "Compiled code reads the output by the fake's shape, dtype and strides. Make them agree.",
    ),
}


def require_true_registrations(run: Callable[[], object]) -> None:
    """Try each custom operator that `run` calls, on the arguments that it really gets."""
    __tracebackhide__ = True
    with _Recording() as recording:
        attempt(run)
    for operator, arguments, kwargs in recording.calls.values():
        for test, (wording, cause, headline, advice) in _TESTS.items():
            error = attempt(_opcheck, operator, arguments, kwargs, test)
            found = error.__cause__ if isinstance(error, Exception) else None
            if found is not None and re.search(wording, str(found)):
                name = operator.name()
                said = re.sub(r"When comparing .* found ", "", summary(found))
                raise failure(cause, headline.format(name), said, advice, operator=name) from found


def _opcheck(operator: Any, arguments: Any, kwargs: Any, test: str) -> None:
    torch.library.opcheck(operator, arguments, kwargs, test_utils=test)


class _Recording(TorchDispatchMode):
    """Keeps the first call of each operator with each form of arguments, in backward too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[object, tuple[Any, Any, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if func.namespace not in _STOCK:
            tensors = tree.tensors_in(given, "").values()
            key = func, *((each.shape, each.dtype, each.is_contiguous()) for each in tensors)
            if key not in self.calls:
                copies = (copy_with_strides(each.detach()) for each in tensors)
                self.calls[key] = func, *tree.replace(given, copies)
        return func(*given[0], **given[1])
