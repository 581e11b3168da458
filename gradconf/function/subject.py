"""The function under test, seen as a map between two real vectors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import nan, sqrt
from typing import Any

import torch
from torch import Tensor

from gradconf.function import tree
from gradconf.function.binding import Binding
from gradconf.function.interruptions import is_interruption
from gradconf.function.space import Space, is_float


class Subject:
    def __init__(self, binding: Binding) -> None:
        __tracebackhide__ = True
        self.binding = binding
        self.last_error: Exception | None = None  # the latest, from a point near the inputs
        result = binding.first_call()
        found = tree.tensors_in(result, "output")
        self.hides_outputs = not found and binding.has_gradient is None and not _is_empty(result)
        self.leaves = [binding.tensors[slot] for slot in binding.variables]
        self._memory = [leaf.data for leaf in self.leaves]
        self._values = [
            binding.sparse[slot].values if slot in binding.sparse else binding.saved[slot]
            for slot in binding.variables
        ]
        device = self.leaves[0].device
        self.inputs = Space([binding.paths[s] for s in binding.variables], self._values, device)

        # As in torch: outputs without a history are constants, unless no output has one.
        floats = [path for path, tensor in found.items() if is_float(tensor)]
        paths = [path for path in floats if found[path].requires_grad]
        self.differentiable = bool(paths)
        paths = paths or floats
        self._picked = [list(found).index(path) for path in paths]
        self._results: list[Tensor] | None = [self.binding.strided(found[path]) for path in paths]
        self.outputs = Space(paths, self._results, device)
        self.value = self.outputs.flatten(self._results)
        self.magnitude = sqrt(self.value.dot(self.value))
        dtypes = [part.dtype for part in (*self.inputs.parts, *self.outputs.parts)]
        self.dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)  # it limits differences

    @cached_property
    def point(self) -> Tensor:
        return self.inputs.flatten(self._values)

    def smallest_fault(self, atol: float) -> float:
        """The least that a wrong entry is off in its real or its imaginary part."""
        return atol / sqrt(2) if self.inputs.is_complex or self.outputs.is_complex else atol

    @property
    def results(self) -> list[Tensor]:
        """The outputs at the user's inputs, with their graph."""
        if self._results is None:
            self._results = self.run(self.binding.tensors)
        return self._results

    def forget_results(self) -> None:
        self._results = None

    def substituting(self, substitutes: dict[int, Tensor]) -> list[Tensor]:
        return [substitutes.get(slot, each) for slot, each in enumerate(self.binding.tensors)]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs that are checked, for these tensors in the binding's slots."""
        __tracebackhide__ = True
        return self.pick(self.binding.call(tensors))

    def as_function_of(self, slots: Sequence[int]) -> Callable[..., tuple[Tensor, ...]]:
        """A plain function of the tensors in `slots`, for torch's own tools."""

        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(self.run(self.substituting(dict(zip(slots, tensors, strict=True)))))

        return function

    def pick(self, result: Any) -> list[Tensor]:
        found = list(tree.tensors_in(result, "").values())
        return [self.binding.strided(found[position]) for position in self._picked]

    def around(self, direction: Tensor, steps: Sequence[float]) -> list[Tensor]:
        """The values at `point + step * direction`. NaN where the function refuses a point."""
        pieces = self.inputs.split(direction)
        try:
            return [self._moved(pieces, step) for step in steps]
        finally:
            for memory, values in zip(self._memory, self._values, strict=True):
                if memory.layout == torch.strided:
                    memory.copy_(values)

    def pull_back(
        self, results: Sequence[Tensor], cotangents: Sequence[Tensor | None], **options: Any
    ) -> Sequence[Tensor | None]:
        """One backward pass to the user's inputs."""
        __tracebackhide__ = True
        binding = self.binding
        return binding.gradients(results, cotangents, binding.tensors, binding.variables, **options)

    def flatten_gradients(self, gradients: Sequence[Tensor | None]) -> Tensor:
        if sparse := self.binding.sparse:
            gradients = [
                sparse[slot].counted(each) if slot in sparse and each is not None else each
                for slot, each in zip(self.binding.variables, gradients, strict=True)
            ]
        return self.inputs.flatten(gradients)

    def _moved(self, pieces: list[Tensor], step: float) -> Tensor:
        binding, tensors = self.binding, list(self.binding.tensors)
        for slot, memory, values, piece in zip(
            binding.variables, self._memory, self._values, pieces, strict=True
        ):
            if slot in binding.sparse:
                tensors[slot] = binding.sparse[slot].leaf(values + step * piece)
            else:
                torch.add(values, piece, alpha=step, out=memory)
        try:
            value = self.outputs.flatten(self.run(tensors))
            if value.shape != self.value.shape:
                raise ValueError("the number of output elements changed")
        except Exception as error:  # our step left the domain: the user did not choose this point
            if is_interruption(error):
                raise
            self.last_error = error
            return torch.full_like(self.value, nan)
        return value


def _is_empty(result: object) -> bool:
    return isinstance(result, tuple | list) and not result
