"""Running a function in another arithmetic: with more digits, or with its roundings dealt anew."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from math import inf
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradconf.function.dispatch import DispatchMode
from gradconf.function.effort import RunawayError
from gradconf.function.space import is_strided, is_wrapper

HALVES = (torch.float16, torch.bfloat16)
DOUBLES = (torch.float64, torch.complex128)
# Types of eight bits are left out: a cast to one is a quantisation that the function means.
_WIDENED = (*HALVES, torch.float32, torch.complex32, torch.complex64)
# They draw other numbers in another dtype. The first kind takes it from a tensor.
_FILLERS = frozenset(("rand_like", "randn_like", "uniform_", "normal_", "exponential_"))
_SAMPLERS = _FILLERS | {"rand", "randn"}
_CONTAINERS = (list, tuple, dict)
_DOUBLE_BITS = 53
CHUNK = 2**16  # elements that stay in the cache; a temporary of millions costs page faults too


def widened(dtype: torch.dtype, wide: torch.dtype) -> torch.dtype:
    return _wider(wide).get(dtype, dtype)


@cache
def _wider(wide: torch.dtype) -> dict[torch.dtype, torch.dtype]:
    pairs = ((each, torch.promote_types(each, wide)) for each in _WIDENED)
    return {dtype: wider for dtype, wider in pairs if wider is not dtype}


class _Operator(NamedTuple):
    name: str
    is_view: bool
    writes: bool
    positions: frozenset[int]  # of the arguments that are not widened
    names: frozenset[str]  # of the same


@cache
def _read(func: Any) -> _Operator:
    """Once for each operator, since reading its schema takes longer than running it."""
    arguments = func._schema.arguments
    written = {each.name for each in arguments if each.alias_info is not None}
    # What is written on the side, as running statistics are, may as well be a copy.
    kept = written - {each.name for each in arguments[1:] if not each.kwarg_only}
    kept |= {"dtype"} if torch.Tag.nondeterministic_seeded in func.tags else set()
    positions = frozenset(n for n, each in enumerate(arguments) if each.name in kept)
    name = func.overloadpacket.__name__
    return _Operator(name, func.is_view, bool(written), positions, frozenset(kept))


class Grid(NamedTuple):
    """The numbers of a coarse format, divided by `stretch`, so that values round another way.

    Unlike random noise, rounding keeps signs, ties and order, and a copy equal to its source.
    """

    bits: int
    stretch: float
    tiny: float = 0.0  # the smallest normal number, under which the spacing stays the same
    side: float = 0  # unless 0, only the inputs move, by this multiple of their rounding
    loss: float = 0  # the share by which each inexact result shrinks, as truncation makes it

    def rounded(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.complex(self.rounded(tensor.real), self.rounded(tensor.imag))
        found = self._nearest(tensor.double() * self.stretch).div_(self.stretch)
        return found.to(tensor.dtype).where(found.abs() < inf, tensor)

    def round_inexact(self, tensor: Tensor) -> None:
        """What the format holds exactly stays, as masks, counts and small constants do."""
        is_large = tensor.numel() > CHUNK and tensor.is_contiguous()
        for piece in tensor.view(-1).split(CHUNK) if is_large else [tensor]:
            found = self.rounded(piece).mul_(1 - self.loss)
            if not piece.is_complex():
                found = piece.where(self._nearest(piece.double()) == piece, found)
            piece.copy_(found)

    def _nearest(self, values: Tensor) -> Tensor:
        lifted = values * (2.0 ** (_DOUBLE_BITS - self.bits) + 1)  # Veltkamp's splitting
        nearest = lifted.sub_(lifted - values)
        if not self.tiny:
            return nearest
        spacing = self.tiny * 2.0 ** (1 - self.bits)
        return nearest.where(values.abs() >= self.tiny, (values / spacing).round_().mul_(spacing))


class Sampling(DispatchMode):
    """Lists the dtype of each random draw."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: list[torch.dtype] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _read(func).name in _SAMPLERS:
            self.dtypes.append(result.dtype)
        return result


class Widening(DispatchMode):
    """Every operation computes in `wide`, whatever a cast, autocast or a captured weight says.

    Random numbers are drawn in the dtypes of `sampled`, in turn. With a `grid`, every result is
    rounded to it. With `operators`, torch's own compute in that dtype, unseen by the function.
    """

    count = 0  # of the operations so far
    draws = 0
    most = inf

    def __init__(
        self,
        wide: torch.dtype,
        sampled: Sequence[torch.dtype],
        grid: Grid | None,
        operators: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._wide, self._sampled, self._grid, self._operators = wide, sampled, grid, operators
        self._wider = _wider(wide)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        if self.count > self.most:
            raise RunawayError("an iteration does not converge with these roundings")
        kwargs, (name, is_view, writes, positions, names) = kwargs or {}, _read(func)
        if is_view or (name == "_to_copy" and _is_autograds(sys._getframe(1))):
            return func(*args, **kwargs)  # autograd insists on a captured leaf's own dtype
        if name in _SAMPLERS:
            own = self._sampled[min(self.draws, len(self._sampled) - 1)].to_real()
            self.draws += 1
            if name in _FILLERS and args[0].dtype == self._wide:
                drawn = func(args[0].to(own), *args[1:], **kwargs)
                return args[0].copy_(drawn) if name.endswith("_") else self._widen(drawn)
            if kwargs.get("dtype") is self._wide:
                kwargs = kwargs | {"dtype": own}
        args = [each if n in positions else self._widen(each) for n, each in enumerate(args)]
        if kwargs:
            kwargs = {k: each if k in names else self._widen(each) for k, each in kwargs.items()}
        if self._operators and not writes and func.namespace == "aten":
            with suppress(RuntimeError):  # it has no kernel for that dtype
                return self._widen(func(*mapped(self._narrow, args), **kwargs))
        result = func(*args, **kwargs)
        result = result if writes else self._widen(result)
        return result if self._grid is None else mapped(lambda e: self._round(e, writes), result)

    def _widen(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            if (dtype := self._wider.get(given.dtype)) is None:
                return given
            if given._is_zerotensor():
                return torch.zeros(given.shape, dtype=dtype, device=given.device)
            return _converted(given, dtype)
        if type(given) in (list, tuple):
            return type(given)(map(self._widen, given))
        return self._wider.get(given, given) if type(given) is torch.dtype else given

    def _narrow(self, given: Any) -> Any:
        assert self._operators is not None
        is_wide = isinstance(given, Tensor) and given.dtype == self._wide
        return (
            _converted(given, self._operators) if is_wide and not given._is_zerotensor() else given
        )

    def _round(self, given: Any, is_written: bool) -> Any:
        assert self._grid is not None
        if not isinstance(given, Tensor) or given.dtype.to_real() != self._wide:
            return given
        if is_wrapper(given) or not is_strided(given):
            # It may have been built around the memory of one of its arguments.
            given = given if is_written else given.clone()
            for each in _held_by(given):
                self._round(each, is_written)
        # Forward mode's symbolic zeros have no memory, and down here nothing guards against a read.
        elif not (given._is_zerotensor() or given.is_conj() or given.is_neg()) and all(
            given.stride()
        ):
            self._grid.round_inexact(given)
        return given


class Substituting(TorchFunctionMode):
    """Operations get other tensors in the place of those with these ids, which a closure holds.

    They get `wide` copies of other parameters, since some compare dtypes before they compute.
    """

    was_needed = False

    def __init__(self, substitutes: Mapping[int, Tensor], wide: torch.dtype) -> None:
        super().__init__()
        self._substitutes, self._wider = substitutes, _wider(wide)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        change = self._substitute
        args = [mapped(change, e) if type(e) in _CONTAINERS else change(e) for e in args]
        return func(*args, **mapped(change, kwargs)) if kwargs else func(*args)

    def _substitute(self, given: Any) -> Any:
        found = self._substitutes.get(id(given), given)
        if found is given and type(given) is nn.Parameter and given.dtype in self._wider:
            found = given.detach().to(self._wider[given.dtype]).requires_grad_(given.requires_grad)
        self.was_needed |= found is not given
        return found


def mapped(change: Callable[[Any], Any], given: Any) -> Any:
    """Over the containers that an operator's arguments and results come in."""
    if type(given) in (list, tuple):
        return type(given)([mapped(change, each) for each in given])
    if type(given) is dict:
        return {name: mapped(change, each) for name, each in given.items()}
    return change(given)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Some operators save what their backward reads only if an argument requires a gradient."""
    copy = tensor.to(dtype)
    return copy.requires_grad_() if tensor.requires_grad and not copy.requires_grad else copy


def _held_by(tensor: Any) -> list[Any]:
    """The tensors in which a subclass, or a sparse or nested tensor, keeps its numbers."""
    if is_wrapper(tensor):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        return [getattr(tensor, name) for name in names]
    return [] if tensor.is_mkldnn else [tensor._values() if tensor.is_sparse else tensor.values()]


def _is_autograds(frame: FrameType | None) -> bool:
    """Whether the engine itself asks for an operation, and not a backward written in Python."""
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("torch._dynamo", "torch._comp")
    ):
        frame = frame.f_back
    return frame is None or frame.f_globals.get("__name__") == "torch.autograd.graph"
