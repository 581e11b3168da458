"""A reference, or the function itself, on copies of the function's tensors in another dtype."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradconf.function import tree
from gradconf.function.arithmetic import Grid, Sampling, Substituting, Widening, widened
from gradconf.function.attempts import attempt
from gradconf.function.binding import Binding
from gradconf.function.draws import GRAIN, Draws
from gradconf.function.effort import most_after
from gradconf.function.forward import Forward
from gradconf.function.interruptions import is_interruption
from gradconf.function.layouts import storage_of
from gradconf.function.modules import swapped
from gradconf.function.partners import partners_in
from gradconf.function.space import LARGEST_ON_THE_HOST, copy_of, dense, is_float, is_strided
from gradconf.function.stand_ins import dressed_as
from gradconf.function.subject import Subject


class Refused(Exception):
    """A twin does not run in its dtype. The cause is its own error."""


@contextmanager
def refusing(*but: type[Exception]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if is_interruption(error) or isinstance(error, (Refused, *but)):
            raise
        raise Refused from error


def wider_dtypes(subject: Subject) -> list[torch.dtype]:
    """The dtypes that a twin may have, the best first."""
    is_half = torch.finfo(subject.dtype).bits < 32
    return [torch.float64, torch.float32] if is_half else [torch.float64]


class TwinBinding(Binding):
    """Has the slots and the outputs of the original. A `wide` of `None` keeps every dtype.

    An `untied` of 1 or -1 moves the variables by less than their rounding, which parts ties.
    """

    grid: Grid | None = None
    operators: torch.dtype | None = None  # the dtype in which torch's own compute, if not `wide`

    def __init__(
        self,
        original: Subject,
        func: Callable[..., Any],
        wide: torch.dtype | None,
        undo: ExitStack,
        untied: int,
    ) -> None:
        source = original.binding
        source.reset()
        self.wide = wide
        self.extras: dict[str, Tensor] = {}  # the latest outputs that are not differentiated
        self.unpaired: dict[str, Tensor] = {}  # those that have a history here, with it
        self.reached: list[int] | None = None  # the variables that the outputs depend on
        self._original, self._func = original, func
        self._usual_operations = 0  # of a pass without further rounding
        self._may_hold_originals = True  # as a closure does; the first call tells
        self._sampled: list[torch.dtype] | None = None  # of its draws at the user's own tensors
        self._partners = partners_in(func, source)
        self._zero = torch.zeros((), dtype=torch.float16, device="cpu", requires_grad=True)
        # The function itself keeps its layouts, on which it may branch or rely.
        is_itself = func is source.func
        tensors = [
            each if wide is None else _copy(each, wide, is_itself) for each in source.tensors
        ]
        draws = Draws(original.inputs.device, stream=6)
        for slot in source.kept.keys() & source.variables if untied else ():
            _untie(
                tensors[slot].detach(), untied * torch.finfo(source.tensors[slot].dtype).eps, draws
            )
        super().__init__(func, tensors, {}, undo, masked=source.masked, parameters=False)
        self.func, self.has_gradient = self._as_the_original, source.has_gradient
        undo.callback(
            setattr, self, "func", func
        )  # or the wide copies would wait for the collector
        self.paths, self.variables = list(source.paths), list(source.variables)

    def first_call(self) -> Any:
        __tracebackhide__ = True
        result = super().first_call()
        # A custom Function may return a workspace, and finite differences write to the inputs.
        inputs = {each.storage for each in self.kept.values()}
        self.is_private = not self.functions and inputs.isdisjoint(map(storage_of, result.values()))
        return result

    def gradients(self, *arguments: Any, **options: Any) -> Sequence[Tensor | None]:
        __tracebackhide__ = True
        with self._arithmetic():
            return super().gradients(*arguments, **options)

    @contextmanager
    def _arithmetic(self) -> Iterator[Widening | None]:
        """A loop that waits for the last digits of float64 would never end on a coarser grid."""
        if self.wide is None:
            yield None
            return
        grid = None if self.grid and self.grid.side else self.grid
        mode = Widening(self.wide, self._sampled or [self._original.dtype], grid, self.operators)
        if grid or self.operators:
            mode.most = most_after(self._usual_operations)
        with mode:
            yield mode
        if not (grid or self.operators):
            self._usual_operations = max(self._usual_operations, mode.count)

    def _as_the_original(self, *given: Tensor) -> tree.Named:
        __tracebackhide__ = True
        source, tensors = self._original.binding, list(given)
        for slot in self.variables if self.grid else ():
            tensors[slot] = self._on_the_grid(tensors[slot])
        moved = [slot for slot, each in enumerate(tensors) if each is not source.tensors[slot]]
        substitutes = {id(source.tensors[slot]): tensors[slot] for slot in moved}

        def func(*arguments: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self.wide is None or not self._may_hold_originals:
                return self._func(*arguments, **kwargs)
            with Substituting(substitutes, self.wide) as mode:
                found = self._func(*arguments, **kwargs)
            self._may_hold_originals = self.reached is not None or mode.was_needed
            return found

        with (
            swapped([(e, tensors[n]) for n, e in self._partners.items()]),
            self._arithmetic() as mode,
        ):
            result = self._through_the_source(func, tensors)
        if mode and mode.draws and self._sampled is None:
            with Sampling() as sampling:  # a wide dtype may be an input's, or the function's choice
                attempt(self._through_the_source, self._func, source.tensors)
            source.restore()
            self._sampled = sampling.dtypes
            return self._as_the_original(*given)
        if self.reached is None:
            strided = [slot for slot in self.variables if slot not in self.forms]
            if self.wide and source.reached_directly(result, strided):
                raise ValueError("a custom Function gets a checked tensor through a closure")
            self.reached = self.reached_directly(result, strided)
        return self._aligned(result)

    def _through_the_source(self, func: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        __tracebackhide__ = True
        source = self._original.binding
        usual, source.func = source.func, func
        try:
            return source.call(tensors)
        finally:
            source.func = usual

    def _on_the_grid(self, tensor: Tensor) -> Tensor:
        if self.grid is None or not is_strided(tensor):
            return tensor
        values = tensor.detach()
        move = (self.grid.rounded(values) - values).nan_to_num(0, 0, 0)
        return tensor + (self.grid.side or 1) * move

    def _aligned(self, result: Any) -> tree.Named:
        """By path where the two have the same structure, and otherwise in order."""
        __tracebackhide__ = True
        parts, found = self._original.outputs.parts, tree.tensors_in(result, "output")
        if isinstance(result, tree.Named):  # gradients, of which an absent one is zero
            found = {
                p.path: torch.zeros(p.shape, dtype=p.dtype, device=p.device) for p in parts
            } | found
        if all(part.path in found for part in parts):
            picked = [self.strided(found.pop(part.path)) for part in parts]
            self.extras = {path: dense(each) for path, each in found.items() if is_float(each)}
        else:
            picked = self._original.pick(result)
            # A function that returns one bare tensor claims nothing about further results.
            is_bare = [part.path for part in parts] == ["output"]
            paired = set(range(len(found)) if is_bare else self._original.picked)
            found = {path: each for n, (path, each) in enumerate(found.items()) if n not in paired}
        self.unpaired = {path: each for path, each in found.items() if each.requires_grad}
        if len(picked) < len(parts):
            raise ValueError(f"nothing is returned for {parts[len(picked)].path}")
        # A subject takes an output without a history for a constant, and would leave it out.
        picked = [each if _has_derivative(each) else each + self._zero for each in picked]
        return tree.Named(zip((part.path for part in parts), picked, strict=True))


class Twin:
    """Takes and gives the vectors of the original's spaces. Raises `Refused` if it cannot."""

    def __init__(
        self,
        original: Subject,
        func: Callable[..., Any],
        wide: torch.dtype | None,
        undo: ExitStack,
        untied: int = 0,
    ) -> None:
        __tracebackhide__ = True
        with refusing():
            self.binding = TwinBinding(original, func, wide, undo, untied)
            self.subject = Subject(self.binding)
        self.subject.single_use = original.single_use
        self.extras = self.binding.extras
        self.has_drawn = original.binding.random.has_drawn()
        self._forward = Forward(self.subject)

    @contextmanager
    def rounding_to(self, target: Grid | torch.dtype) -> Iterator[None]:
        """To a dtype, in which torch's own operators then compute, or to a grid."""
        if isinstance(target, Grid):
            self.binding.grid = target
        else:
            self.binding.operators = target
        self.subject.forget_results()
        try:
            yield
        finally:
            self.binding.grid = self.binding.operators = None
            self.subject.forget_results()

    def outputs(self) -> tuple[list[Tensor], dict[str, Tensor]]:
        """The differentiated ones, and the others by path."""
        __tracebackhide__ = True
        if self.binding.grid is None and self.binding.operators is None:
            return self.subject.values_at_start, self.extras
        with refusing():
            return [*map(copy_of, self.subject.results)], self.binding.extras

    def pull(self, weights: Tensor) -> Tensor:
        __tracebackhide__ = True
        return self.subject.flatten_gradients(self.pull_back(self.subject.outputs.split(weights)))

    def pull_back(self, cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
        __tracebackhide__ = True
        subject = self.subject
        with refusing():
            pairs = zip(subject.outputs.parts, cotangents, strict=True)
            given = [self._rounded(e.to(p.device).to(p.dtype, copy=True)) for p, e in pairs]
            return subject.pull_back(subject.results, given)

    def push(self, direction: Tensor) -> Tensor:
        __tracebackhide__ = True
        with refusing():
            return self._forward.product(self._rounded(direction))

    def _rounded(self, vector: Tensor) -> Tensor:
        grid = self.binding.grid
        return vector if grid is None or grid.side else grid.rounded(vector)


def _has_derivative(output: Tensor) -> bool:
    """A dual one is left alone too: adding to it makes torch import its compiler."""
    return output.requires_grad or forward_ad.unpack_dual(output).tangent is not None


def _copy(tensor: Tensor, wide: torch.dtype, keeps_layout: bool) -> Tensor:
    if not is_float(tensor):
        return tensor
    dtype, values = widened(tensor.dtype, wide), tensor.detach()
    if keeps_layout and (count := _elements_behind(values)):
        memory = values.as_strided((count,), (1,), 0).to(dtype, copy=True)
        copy = memory.as_strided(values.shape, values.stride(), values.storage_offset()).detach()
    else:
        copy = values.to(dtype, copy=True)
    return dressed_as(tensor, copy.requires_grad_(tensor.requires_grad))


def _elements_behind(view: Tensor) -> int:
    """Those of its memory, if it shows only a part of them and all are cheap to copy."""
    if type(view) is not Tensor or not is_strided(view):
        return 0
    count = view.untyped_storage().nbytes() // view.itemsize
    return count if view.numel() < count <= LARGEST_ON_THE_HOST else 0


def _untie(values: Tensor, eps: float, draws: Draws) -> None:
    """Move each element by up to a quarter of `eps`, and no two by the same share."""
    count = values.numel()
    shares = draws.vector(count).abs() - draws.vector(count).abs() * GRAIN
    values.mul_(1 - eps / 4 * shares.view(values.shape).to(values))
