"""One call of a custom Function, kept so that it can be checked alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import ismethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_unflatten

from gradconf.call import Request
from gradconf.custom.identity import Identity
from gradconf.custom.rebinding import apply
from gradconf.function import tree
from gradconf.function.arithmetic import widened
from gradconf.function.layouts import copy_with_strides
from gradconf.function.snapshot import Snapshot
from gradconf.function.stand_ins import with_attributes

_ON_THE_SAME_TENSORS = (
    "backward_ad",
    "retain_graph",
    "undefined_grad",
    "batched_grad",
    "nonzero_grad",
    "linearity",
)


class Recorded(NamedTuple):
    request: Request
    autocast: dict[str, torch.dtype]  # by the type of device
    shares_leaves: bool = False  # with code among its arguments, so no other tensor may stand in

    def allows(self, check: str) -> bool:
        return not self.shares_leaves or check in _ON_THE_SAME_TENSORS

    @contextmanager
    def as_it_ran(self) -> Iterator[Request]:
        """Afterwards, whatever the arguments share with their owner is as it was."""
        with ExitStack() as stack:
            held = _held_by(self.request)
            stack.callback(held.put_back, held.kept)
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield self.request

    def widened(self) -> "Recorded | None":
        """The same call in double precision, if that is another call and a faithful one."""
        given = (self.request.inputs, self.request.kwargs)
        tensors = list(tree.tensors_in(given, "").values())
        if self.shares_leaves or all(each.dtype == _wide(each) for each in tensors):
            return None
        wide = (
            each.detach().to(_wide(each)).requires_grad_(each.requires_grad) for each in tensors
        )
        inputs, kwargs = tree.replace(given, wide)
        return Recorded(self.request._replace(inputs=inputs, kwargs=kwargs), {})


def _held_by(request: Request) -> Snapshot:
    """State objects, and attributes of tensors such as `weight.main_grad`, are not copies."""
    given = (*request.inputs, *request.kwargs.values())
    held = Snapshot({id(each) for each in given})  # the checks put a tensor argument back
    for each in given:
        held.add(each.__self__ if ismethod(each) else each)
    for tensor in held.tensors:  # which grows meanwhile
        held.add(vars(tensor))
    return held


def _wide(tensor: Tensor) -> torch.dtype:
    return widened(tensor.dtype, torch.float64)


def record(cls: Any, identity: Identity, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recorded:
    """Copy the arguments, before the Function or later code can write to them."""
    func: Callable[..., Any] = partial(apply, cls)
    if identity.operator is not None:  # torch has added what it needs to dispatch this one call
        if hasattr(args[-1], "input_spec"):
            args = tree_unflatten(list(args[:-1]), args[-1].input_spec)
        func, args, kwargs = identity.operator, args[:-1], args[-1].keyword_only_args
    with torch._C.DisableTorchFunction():
        tensors = list(tree.tensors_in((args, kwargs), "").values())
        # Code that is passed in may hold a parameter that is also an argument, as an adjoint
        # solver's does. A copy would part the two.
        has_code = any(map(callable, tree_leaves((args, kwargs))))
        shared = {id(each) for each in tensors if has_code and each.is_leaf and each.requires_grad}
        copies = (each if id(each) in shared else _copy(each) for each in tensors)
        args, kwargs = tree.replace((tuple(args), kwargs), copies)
        devices = {each.device.type for each in tensors}
    autocast = {
        device: torch.get_autocast_dtype(device)
        for device in filter(torch.amp.is_autocast_available, devices)
        if torch.is_autocast_enabled(device)
    }
    return Recorded(Request(func, args, kwargs), autocast, bool(shared))


def _copy(tensor: Tensor) -> Tensor:
    copy = copy_with_strides(tensor.detach()).requires_grad_(tensor.requires_grad)
    return with_attributes(tensor, copy)
