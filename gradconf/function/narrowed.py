"""Running a double-precision function in single precision."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradconf.function import tree

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def narrowed(tensor: Tensor) -> Tensor:
    return tensor.to(_SINGLE[tensor.dtype]) if tensor.dtype in _SINGLE else tensor


class Narrowing(TorchFunctionMode):
    """Narrows what no argument reaches: weights, buffers, and tensors that a closure holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        # Properties and methods such as `.data` and `copy_` must reach the tensor itself.
        if getattr(func, "__name__", "") not in ("__get__", "__set__", "copy_"):
            tensors = tree.tensors_in(given, "").values()
            given = tree.replace(given, map(narrowed, tensors))
        return func(*given[0], **given[1])
