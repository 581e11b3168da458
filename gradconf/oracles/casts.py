"""Rounding inside a function: terms that are computed in fewer digits than its inputs have.

Such a term stands still at small steps, so that a difference shows a clean slope without it.
No difference can tell that from a true staircase, but the casts can be seen.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from gradconf.function.draws import Draws
from gradconf.function.space import largest, work_device
from gradconf.function.subject import Subject

# In roundings. In a sum the effects of one shake cancel too often. A term as flat as a sigmoid may
# round both away, and only then is it worth risking that a harder one flips a comparison.
_SHAKES, _HARD_SHAKE = (1, 1), 16
_EXPORTS = (Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_OPERATORS = (OpOverload, OpOverloadPacket)  # of `torch.ops`, where extensions put theirs
_roundoff = cache(lambda dtype: torch.finfo(dtype).eps if _is_float(dtype) else 0.0)


class Cast(NamedTuple):
    number: int  # among the operations of one evaluation
    dtype: torch.dtype
    fingerprint: float  # of what was cast


class InnerRounding(NamedTuple):
    dtype: torch.dtype
    noise: Tensor  # how far it moves each output


class CastWatcher(TorchFunctionMode):
    """Lists the operations that round to fewer digits than `dtype` has, or shakes given ones."""

    def __init__(
        self, dtype: torch.dtype, shaken: Sequence[Cast] = (), stream: int = 0, force: int = 1
    ) -> None:
        super().__init__()
        self.casts: list[Cast] = []
        self.left_torch = False  # other code has been given a tensor's memory
        self._own = _roundoff(dtype)
        self._shaken = {cast.number: (_roundoff(cast.dtype), force) for cast in shaken}
        self._stream = stream
        self._count = 0
        self._rounded: dict[int, Tensor] = {}  # what came of shaken casts, and is still as narrow

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        number = self._count = self._count + 1
        if func in _EXPORTS or isinstance(func, _OPERATORS):
            self.left_torch = True
        if number in self._shaken:
            roundoff, force = self._shaken[number]
            args = [self._shake(e, force * roundoff) if _is_wider(e, roundoff) else e for e in args]
        elif self._rounded:
            args = [self._before_promotion(each, args) for each in args]
        result = func(*args, **(kwargs or {}))
        target = args[0] if func is Tensor.__setitem__ else result
        target = target[0] if isinstance(target, tuple) and target else target
        if isinstance(target, Tensor) and (roundoff := _roundoff(target.dtype)) > self._own:
            wider = [each.detach() for each in _tensors(args) if _is_wider(each, roundoff)]
            if wider:
                total = sum(_fingerprint(each) for each in wider)
                self.casts.append(Cast(number, target.dtype, total))
        if self._shaken and isinstance(target, Tensor) and _is_float(target.dtype):
            return self._followed(number, args, target, result)
        return result

    def _followed(self, number: int, args: Any, target: Tensor, result: Any) -> Any:
        """A flat function rounds a shake of its argument away, so shake what is widened again."""
        narrow = [_roundoff(each.dtype) for each in _tensors(args) if id(each) in self._rounded]
        if number in self._shaken or _roundoff(target.dtype) in narrow:
            self._rounded[id(target)] = target
        elif len(narrow) == len([*filter(torch.is_tensor, args)]) == 1 and target is result:
            return self._shake(result, narrow[0]) if _is_wider(result, narrow[0]) else result
        return result

    def _before_promotion(self, given: Any, args: Any) -> Any:
        roundoff = _roundoff(given.dtype) if id(given) in self._rounded else 0
        if roundoff and any(_is_wider(each, roundoff) for each in args):
            return self._shake(given, roundoff)
        return given

    def _shake(self, given: Tensor, share: float) -> Tensor:
        self._stream += len(_SHAKES) + 1
        draws = Draws(work_device(given.device, [given]), stream=self._stream).vector(given.numel())
        factors = (1 + share * draws.view(given.shape)).to(given.real.dtype)
        return given * factors.to(given.device)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with uncompiled(), self:
            yield


def inner_rounding(subject: Subject, direction: Tensor, reach: float) -> InnerRounding | None:
    """Shake what is cast by one rounding, if it moves with the inputs, and see what follows."""

    def watched(step: float, watcher: CastWatcher) -> Tensor:
        return subject.around(direction, (step,), watcher.watching())[0]

    here, there = CastWatcher(subject.dtype), CastWatcher(subject.dtype)
    value, _ = watched(0, here), watched(reach, there)
    moving = [cast for cast in here.casts if cast not in there.casts]
    if not moving:
        return None
    noise, stair = torch.zeros_like(value), 0.0
    for stream, force in enumerate((*_SHAKES, _HARD_SHAKE)):
        if force != _HARD_SHAKE or not stair:
            moved = watched(0, CastWatcher(subject.dtype, moving, stream, force))
            moved.sub_(value).abs_().nan_to_num_(0, 0, 0)
            noise, stair = noise.maximum(moved / force), max(stair, largest(moved))
    dtype = max((cast.dtype for cast in moving), key=_roundoff)
    # A shake that is itself rounded away leaves a row still, though the row is rounded too.
    own = value.abs().nan_to_num_(0, 0, 0).mul_(_roundoff(dtype)).clamp_(max=stair)
    return InnerRounding(dtype, noise.maximum(own)) if stair else None


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _tensors(args: Any) -> Iterator[Any]:
    for each in args:
        yield from each if isinstance(each, list | tuple) else (each,)


def _is_wider(given: Any, roundoff: float) -> bool:
    return (
        isinstance(given, Tensor)
        and 0 < _roundoff(given.dtype) < roundoff
        and given.layout == torch.strided
    )


def _fingerprint(tensor: Tensor) -> float:
    """Weighted, since the plain sum of a softmax or of a centred row never moves."""
    values = (tensor.real + tensor.imag if tensor.is_complex() else tensor).reshape(-1)
    weights = Draws(work_device(values.device, [values])).vector(len(values))
    try:
        return float(values.to(weights.device).to(weights).nan_to_num(0, 0, 0).dot(weights))
    except RuntimeError:  # under vmap a tensor has no single value, so assume that it moves
        return float("nan")


def uncompiled() -> AbstractContextManager[Any]:
    """Dynamo would compile the function anew for the watcher, and then hide its operations."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    return nullcontext()
