"""The function under test, seen as a map between two real vectors."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import copysign, nan, sqrt
from typing import Any

import torch
from torch import Tensor

from gradconf.config.fields import DEFAULTS
from gradconf.failure import CheckFailed, failure
from gradconf.function import tree
from gradconf.function.binding import Binding
from gradconf.function.interruptions import is_interruption
from gradconf.function.once import once
from gradconf.function.space import Space, copy_of, dense, is_float, largest, work_device
from gradconf.function.stand_ins import dressed_as, with_attributes
from gradconf.function.unsupported import summary

Watcher = AbstractContextManager[object]
_UNWATCHED = nullcontext()


class Subject:
    """`eps` is the step of torch's check, under which the outputs must keep their shapes."""

    single_use = False  # each backward pass gets a forward of its own

    def __init__(self, binding: Binding, eps: float = DEFAULTS["eps"]) -> None:
        __tracebackhide__ = True
        self.binding = binding
        self._watcher: Watcher | None = None
        # The latest from a point near the inputs, as text: its traceback would hold the tensors.
        self.last_error = ""
        self._eps = eps
        result = binding.first_call()
        found = tree.tensors_in(result, "output")
        self.hides_outputs = not found and binding.has_gradient is None and not _is_empty(result)
        self.leaves = [binding.tensors[slot] for slot in binding.variables]
        self._values = [binding.values(slot) for slot in binding.variables]

        # As in torch: outputs without a history are constants, unless no output has one.
        floats = [(n, path, each) for n, (path, each) in enumerate(found.items()) if is_float(each)]
        picked = [each for each in floats if each[2].requires_grad]
        self.differentiable = bool(picked)
        picked = picked or floats
        self.picked = [position for position, _, _ in picked]  # among the tensors of a result
        self._results: list[Tensor] | None = [binding.strided(each) for _, _, each in picked]
        self._made_at = binding.evaluations
        device = work_device(self.leaves[0].device, (*self._values, *self._results))
        self.inputs = Space([binding.paths[s] for s in binding.variables], self._values, device)
        self.outputs = Space([path for _, path, _ in picked], self._results, device)
        self.values_at_start = list(map(dense if binding.is_private else copy_of, self._results))
        dtypes = {part.dtype for part in (*self.inputs.parts, *self.outputs.parts)}
        self.dtype = max(dtypes, key=_coarseness)  # it limits differences

    @once
    def point(self) -> Tensor:
        return self.inputs.flatten(self._values, may_share=True)

    @once
    def value(self) -> Tensor:
        return self.outputs.flatten(self.values_at_start, may_share=True)

    def smallest_fault(self, atol: float) -> float:
        """The least that a wrong entry is off in its real or its imaginary part."""
        return atol / sqrt(2) if self.inputs.is_complex or self.outputs.is_complex else atol

    @property
    def results(self) -> list[Tensor]:
        """The outputs at the user's inputs, with a graph that is fit for one `pull_back`."""
        __tracebackhide__ = True
        binding = self.binding
        # A later call of a module with changing state may have written to what the graph saved.
        if self._results is None or (
            binding.modules.is_volatile and self._made_at != binding.evaluations
        ):
            self._results = self.run(binding.tensors)
            self._made_at = binding.evaluations
        return self._results

    def forget_results(self) -> None:
        self._results = None

    def substituting(self, substitutes: dict[int, Tensor]) -> list[Tensor]:
        return [substitutes.get(slot, each) for slot, each in enumerate(self.binding.tensors)]

    def with_leaves(self, leaves: Mapping[int, Tensor]) -> list[Tensor]:
        """The binding's tensors, with new leaves in some slots that look like the old ones."""
        tensors = self.binding.tensors
        return self.substituting({n: dressed_as(tensors[n], each) for n, each in leaves.items()})

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs that are checked, for these tensors in the binding's slots."""
        __tracebackhide__ = True
        return self.pick(self.binding.call(tensors))

    def as_function_of(self, slots: Sequence[int]) -> Callable[..., tuple[Tensor, ...]]:
        """A plain function of the tensors in `slots`, for torch's own tools."""

        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = self.substituting(dict(zip(slots, tensors, strict=True)))
            for slot in slots:
                with_attributes(self.binding.tensors[slot], given[slot])
            return tuple(self.run(given))

        return function

    def pick(self, result: Any) -> list[Tensor]:
        found = [result] if type(result) is Tensor else [*tree.tensors_in(result, "").values()]
        return [self.binding.strided(found[n]) for n in self.picked if n < len(found)]

    def change_of_form(self, results: Sequence[Tensor]) -> str | None:
        """How outputs differ from those at the user's inputs in number, shape or dtype."""
        if len(results) != len(self.outputs.parts):
            return "the number of outputs changes"
        for part, result in zip(self.outputs.parts, results, strict=True):
            if result.shape != part.shape:
                return f"the shape of {part.path} changes from {[*part.shape]} to {[*result.shape]}"
            if result.dtype != part.dtype:
                return f"the dtype of {part.path} changes from {part.dtype} to {result.dtype}"
        return None

    def around(
        self,
        direction: Tensor,
        steps: Sequence[float],
        watcher: Watcher | None = None,
        keep: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> list[Tensor]:
        """The values at `point + step * direction`. NaN where the function refuses a point.

        The first evaluation runs inside `watcher`. `keep` copies what is wanted of a value.
        """
        __tracebackhide__ = True
        pieces, self._watcher = self.inputs.split(direction), watcher
        try:
            return [keep(self._value_at(direction, pieces, step)) for step in steps]
        finally:
            for slot in self.binding.variables:
                if kept := self.binding.kept.get(slot):
                    kept.memory.copy_(kept.values)

    def pull_back(
        self, results: Sequence[Tensor], cotangents: Sequence[Tensor], **options: Any
    ) -> Sequence[Tensor | None]:
        """One backward pass to the user's inputs. Checks take `results` from `Reverse.graph`."""
        __tracebackhide__ = True
        binding = self.binding
        if self.single_use:
            self._results = None
        return binding.gradients(results, cotangents, binding.tensors, binding.variables, **options)

    def gradient_at(
        self, tensors: Sequence[Tensor], results: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> Tensor:
        """The gradient of results that `run(tensors)` gave. It is zero for a frozen tensor."""
        __tracebackhide__ = True
        binding = self.binding
        slots = [slot for slot in binding.variables if tensors[slot].requires_grad]
        found = dict(
            zip(slots, binding.gradients(results, cotangents, tensors, slots), strict=True)
        )
        return self.flatten_gradients([found.get(slot) for slot in binding.variables])

    def flatten_gradients(
        self, gradients: Sequence[Tensor | None], *, may_share: bool = False
    ) -> Tensor:
        return self.inputs.flatten(self.counted(gradients), may_share=may_share)

    def counted(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Without the elements of sparse inputs that do not count."""
        if not (forms := self.binding.forms):
            return gradients
        return [
            forms[slot].counted(each) if slot in forms and each is not None else each
            for slot, each in zip(self.binding.variables, gradients, strict=True)
        ]

    def _value_at(self, direction: Tensor, pieces: list[Tensor], step: float) -> Tensor:
        """It may share the memory of the output, so it lasts only until the next evaluation."""
        __tracebackhide__ = True
        results = self._moved(pieces, step)
        if results is not None:
            change = self.change_of_form(results)
            if change is None:
                return self.outputs.flatten(results, may_share=True)
            self.last_error = summary(ValueError(change))
            # Farther away than torch's step, this is only the edge of the smooth region.
            near = min(abs(step), self._eps / (largest(direction) or 1))
            results = self._moved(pieces, copysign(near, step)) if near < abs(step) else results
            if results is not None and (change := self.change_of_form(results)):
                raise _jump(change, self._eps)
        return torch.full_like(self.value, nan)

    def _moved(self, pieces: list[Tensor], step: float) -> list[Tensor] | None:
        __tracebackhide__ = True
        binding = self.binding
        tensors = list(binding.tensors) if binding.forms else binding.tensors
        for slot, values, piece in zip(binding.variables, self._values, pieces, strict=True):
            if slot in binding.forms:
                leaf = binding.forms[slot].leaf(values + step * piece)
                tensors[slot] = dressed_as(tensors[slot], leaf)
            else:
                torch.add(values, piece, alpha=step, out=binding.kept[slot].memory)
        watcher, self._watcher = self._watcher or _UNWATCHED, None
        try:
            with watcher:
                result = binding.call(tensors, moved=True)
            return self.pick(result)
        except Exception as error:  # our step left the domain: the user did not choose this point
            if is_interruption(error):
                raise
            self.last_error = summary(error)
            return None


def _jump(change: str, eps: float) -> CheckFailed:
    return failure(
        "kink",
        f"{change} when the inputs move by {eps:g} or less",
        "This says nothing about the gradient. Move the input away from this point.",
    )


@cache
def _coarseness(dtype: torch.dtype) -> tuple[float, bool]:
    return torch.finfo(dtype).eps, not dtype.is_complex


def _is_empty(result: object) -> bool:
    return isinstance(result, tuple | list) and not result
