"""Counting the calls of each custom Function, and keeping a few."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradconf.config import stack
from gradconf.config.fields import Layer
from gradconf.custom.identity import Identity, identify
from gradconf.custom.intercept import Apply, checking, intercepting
from gradconf.custom.recorded import Recorded, record
from gradconf.function import tree
from gradconf.function.layouts import address_range
from gradconf.function.space import is_strided
from gradconf.policy.gates import Gates

CALLS = 4  # kept for each Function
CALL_BYTES = 16 * 2**20  # strict checks of so much take seconds
ALL_BYTES = 256 * 2**20
_SMALL_BYTES = 2**16  # a call of this size is checked so fast that a smaller one gains nothing
# A look at the arguments costs as much as a small Function. The first calls all get one, and then
# one in so many: a prime, which does not keep falling on the same layer of a model.
_LOOKS = 31
_CHOICES = (int, str)


class Sample(NamedTuple):
    recorded: Recorded
    size: int
    layers: tuple[Layer, ...]  # the scope of the call
    gates: Gates


@dataclass
class Seen:
    identity: Identity
    calls: int = 0
    is_reached: bool = False  # by a gradient check
    samples: dict[object, Sample] = field(default_factory=dict)  # by the form of the arguments
    refusal: str = ""  # why the latest call was not kept


class Recorder:
    def __init__(self) -> None:
        self.seen: dict[Identity, Seen] = {}  # a factory's classes count as one
        self._by_class: WeakKeyDictionary[type, Seen | None] = WeakKeyDictionary()
        self._bytes = 0
        self._lock = threading.Lock()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with intercepting(self._see), _noticing_torchs_checker():
            yield

    def _see(self, go_on: Apply, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if torch.is_grad_enabled() and any(
            isinstance(e, torch.Tensor) and e.requires_grad for e in args
        ):
            try:
                seen = self._by_class[cls]
            except KeyError:
                identity = identify(cls)
                seen = identity and self.seen.setdefault(identity, Seen(identity))
                self._by_class[cls] = seen
            if seen is None:
                pass
            elif (in_this_check := checking.get()) is None:
                seen.calls += 1
                if seen.calls < _LOOKS or not seen.calls % _LOOKS:
                    self._offer(seen, cls, args, kwargs)
            elif seen.identity not in in_this_check:  # later calls get tensors of the checker's
                in_this_check.add(seen.identity)
                seen.calls, seen.is_reached = seen.calls + 1, True
                self._offer(seen, cls, args, kwargs)
        return go_on(cls, args, kwargs)

    def _offer(self, seen: Seen, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
            seen.refusal = "it ran only while torch traced it"  # and would trace our look too
            return
        try:
            with torch._C.DisableTorchFunction():
                form = tuple(map(_form_of, args))
                if form not in seen.samples:
                    with self._lock:
                        self._keep(seen, form, cls, args, kwargs)
        except Exception as error:  # which must not reach the watched code
            seen.refusal = f"its arguments could not be copied: {error!r}"

    def _keep(
        self, seen: Seen, form: object, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        samples = seen.samples
        largest = max(samples, key=lambda each: samples[each].size, default=None)
        is_full = len(samples) == CALLS
        if is_full and samples[largest].size <= _SMALL_BYTES:
            return
        tensors = list(tree.tensors_in((args, kwargs), "").values())
        if refusal := _refusal(tensors):
            seen.refusal = refusal
            return
        size, freed = sum(map(_bytes_of, tensors)), samples[largest].size if is_full else 0
        if form in samples or (is_full and 2 * size > freed):
            return
        if size > CALL_BYTES:
            seen.refusal = f"its tensors take more than {CALL_BYTES >> 20} MiB"
        elif self._bytes + size - freed > ALL_BYTES:
            seen.refusal = f"the calls of other Functions fill the {ALL_BYTES >> 20} MiB"
        else:
            test = stack.running_test()
            frames = stack.frames_of(test)
            recorded = record(cls, seen.identity, args, kwargs)
            samples[form] = Sample(
                recorded, size, stack.layers_of(test, frames), Gates(test, frames)
            )
            self._bytes += size - freed
            if is_full:
                del samples[largest]


def _form_of(argument: object) -> object:
    """What may choose another path through a Function. A float is rather a rate that drifts."""
    if isinstance(argument, Tensor):
        return argument.is_nested or argument.shape, argument.dtype, argument.requires_grad
    return argument if isinstance(argument, _CHOICES) else type(argument)


def _refusal(tensors: list[Tensor]) -> str:
    if torch._C._are_functorch_transforms_active():
        return "it ran only under torch.func"
    if any(type(each) not in (Tensor, nn.Parameter) or each.is_meta for each in tensors):
        return "it got a tensor subclass, or tensors without data"
    if not any(each.requires_grad and each.numel() for each in tensors):
        return "its tensors were empty"
    return ""


def _bytes_of(tensor: Tensor) -> int:
    """Of a copy, which keeps gaps, and of the dense values that the checks make."""
    spread = len(address_range(tensor)) if is_strided(tensor) else 0
    return max(spread, tensor.numel() * tensor.element_size())


@contextmanager
def _noticing_torchs_checker() -> Iterator[None]:
    """However `gradcheck` was imported, it looks this helper up in its module."""
    names = vars(sys.modules["torch.autograd.gradcheck"])
    helper = names["_gradcheck_helper"]

    @wraps(helper)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        token = checking.set(checking.get() or set())
        try:
            return helper(*args, **kwargs)
        finally:
            checking.reset(token)

    names["_gradcheck_helper"] = noticed
    try:
        yield
    finally:
        names["_gradcheck_helper"] = helper
