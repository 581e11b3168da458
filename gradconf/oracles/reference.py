"""A reference as the oracle: run with as many digits as it takes."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

from gradconf.failure import failure
from gradconf.function.draws import Draws
from gradconf.function.modules import Weight
from gradconf.function.once import once
from gradconf.function.partners import partners_in
from gradconf.function.space import Part, Space, largest
from gradconf.function.subject import Subject
from gradconf.function.twin import Refused, Twin, refusing, wider_dtypes
from gradconf.oracles.rounding import finest_grids

T = TypeVar("T")

_CLEAR = 4  # times its change under another rounding, a gradient is more than rounding


class Reference:
    has_parameters = False  # known once they have been compared

    def __init__(self, subject: Subject, func: Callable[..., Any]) -> None:
        self._subject = subject
        self._func = func
        self._undo = ExitStack()
        self._eager: list[Twin | None] = []

    @once
    def partners(self) -> dict[int, Weight]:
        return partners_in(self._func, self._subject.binding)

    def using(self, action: Callable[[Twin], T]) -> T:
        """Act on the widest version that runs. The last has the function's own dtypes."""
        __tracebackhide__ = True
        for dtype in (*wider_dtypes(self._subject), None):
            try:
                with ExitStack() as self._undo:
                    self._eager = [None] * (dtype is None)
                    self._undo.callback(self._eager.clear)
                    return action(
                        self._with_the_same_shapes(
                            Twin(self._subject, self._func, dtype, self._undo)
                        )
                    )
            except Refused as refusal:
                error = refusal.__cause__
        # Never `unsupported`, which would blame the function, and could be opted out of.
        raise ValueError(
            f"the reference fails in every dtype, with {type(error).__name__} as above"
        ) from error

    def eager(self) -> Twin | None:
        """Inside `using`: the version in the function's own dtypes, unless that is the widest."""
        __tracebackhide__ = True
        if not self._eager:
            self._eager.append(None)
            with suppress(Refused):
                self._eager[0] = Twin(self._subject, self._func, None, self._undo)
        return self._eager[0]

    def covers(self, twin: Twin, columns: range) -> bool:
        """It may ignore an argument, but a parameter that it lacks it only holds as a constant."""
        binding, reached = self._subject.binding, set(twin.binding.reached or ())
        parts = zip(binding.variables, self._subject.inputs.parts, strict=True)
        slots = [
            slot
            for slot, part in parts
            if slot in binding.parameter_slots and part.start in columns
        ]
        if not slots:
            return True
        self.has_parameters = all(slot in reached or slot in self.partners for slot in slots)
        return self.has_parameters

    def _with_the_same_shapes(self, twin: Twin) -> Twin:
        __tracebackhide__ = True
        for own, true in zip(self._subject.outputs.parts, twin.subject.outputs.parts, strict=True):
            if (own.shape, own.dtype.is_complex) != (true.shape, true.dtype.is_complex):
                raise failure(
                    "wrong_output",
                    f"{own.path} is {_form(own)}, but the reference's is {_form(true)}",
                    output=own.path,
                )
        return twin


def has_gradient(twin: Twin) -> bool:
    """Whether the gradient is more than what is left of terms that cancel."""
    __tracebackhide__ = True
    outputs = twin.subject.outputs
    weights = Draws(outputs.device).vector(outputs.size)
    gradient = twin.pull(weights)
    noise = torch.zeros_like(gradient)
    for grid in finest_grids(twin.binding.wide):
        with twin.rounding_to(grid):
            noise = noise.maximum((twin.pull(weights) - gradient).abs())
    return not largest(gradient) <= _CLEAR * largest(noise)


def lost_output(twin: Twin, columns: range) -> str | None:
    """An output that has a gradient in the twin, while the function gives it none."""
    __tracebackhide__ = True
    binding, inputs = twin.binding, twin.subject.inputs
    for path in list(binding.unpaired):
        with refusing():
            binding.call(binding.tensors)  # a graph may serve only one pass
            results = [binding.strided(binding.unpaired[path])]
            weights = Draws(inputs.device).tensors(Space([path], results, inputs.device))
            gradient = twin.subject.gradient_at(binding.tensors, results, weights)
        if gradient[columns.start : columns.stop].nan_to_num(0).any():
            return path
    return None


def _form(part: Part) -> str:
    return f"{'complex ' * part.dtype.is_complex}of shape {[*part.shape]}"
