"""What the checks of one call share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import Settings
from gradconf.derivatives import Derivatives
from gradconf.failure import element, failure
from gradconf.function.binding import Binding, same_kind
from gradconf.function.draws import Draws
from gradconf.function.modes import Forward, Mode, Reverse, require_repeatable_values
from gradconf.function.space import Space, alike
from gradconf.function.subject import Subject


class Request(NamedTuple):
    """What the user asked to have checked."""

    func: Callable[..., Any]
    inputs: Any
    bind: Callable[..., Binding] = Binding


class Run(NamedTuple):
    """One forward and one backward pass."""

    value: Tensor
    gradient: Tensor
    is_random: bool = False


class Call:
    """`usable` names the checks that are on and not known to fail: others may build on them."""

    def __init__(
        self, request: Request, settings: Settings, usable: set[str], cleanup: ExitStack
    ) -> None:
        __tracebackhide__ = True
        self.request = request
        self.settings = settings
        self.usable = usable
        self.binding = request.bind(
            request.func,
            request.inputs,
            cleanup,
            masked=settings.masked,
            parameters=settings.check_parameters,
        )
        self.subject = subject = Subject(self.binding)
        self.derivatives = Derivatives(subject, settings)
        self.tolerance = self.derivatives.tolerance
        self.reverse = Reverse(subject, settings.nondet_tol)
        self.forward = Forward(subject)
        self.draws = Draws(subject.inputs.device, stream=2)

        count = len(self.binding.parameter_slots)
        split = subject.inputs.parts[-count].start if count else subject.inputs.size
        self.argument_columns = range(split)
        self.parameter_columns = range(split, subject.inputs.size)

    def compare_jacobians(self, mode: Mode, columns: range) -> None:
        __tracebackhide__ = True
        if self.subject.hides_outputs and not self.settings.check_nonzero_grad:
            raise failure("vacuous", "nothing was tested: the function returns no tensor")
        self.derivatives.require_right(mode, columns)

    @cached_property
    def cotangents(self) -> list[Tensor]:
        """One for each output, shared by the plain run and its variants."""
        return self.draws.tensors(self.subject.outputs)

    def cotangent_copies(self) -> list[Tensor]:
        """For a backward pass, which may write to them."""
        return [each.clone() for each in self.cotangents]

    @cached_property
    def plain(self) -> Run:
        """The run on the user's own tensors, to which variants are compared."""
        return Run(self.subject.value, self.gradient(self.subject.results, self.cotangent_copies()))

    def gradient(self, results: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Tensor:
        subject = self.subject
        return subject.flatten_gradients(subject.pull_back(results, cotangents))

    def variant(self, substitutes: dict[int, Tensor]) -> Run:
        """A run with other tensors in some slots. Frozen ones get a zero gradient."""
        subject, binding = self.subject, self.binding
        tensors = subject.substituting(
            {slot: same_kind(binding.tensors[slot], each) for slot, each in substitutes.items()}
        )
        results = subject.run(tensors)
        slots = [slot for slot in binding.variables if tensors[slot].requires_grad]
        cotangents = self.cotangent_copies()
        value = subject.outputs.flatten(results)
        found = dict(
            zip(slots, binding.gradients(results, cotangents, tensors, slots), strict=True)
        )
        gradient = subject.flatten_gradients([found.get(slot) for slot in binding.variables])
        return Run(value, gradient, binding.ambient.has_drawn())

    def require_same_run(self, run: Run, when: str) -> None:
        __tracebackhide__ = True
        if run.is_random and not torch.equal(run.value, self.plain.value):
            return  # another layout or kernel deals out random numbers in another order
        self.require_same(run.value, self.plain.value, self.subject.outputs, "{}", when)
        self.require_same_gradient(run.gradient, self.plain.gradient, when)

    def require_same_gradient(
        self, actual: Tensor, expected: Tensor, when: str, *, tight: bool = False
    ) -> None:
        __tracebackhide__ = True
        inputs = self.subject.inputs
        self.require_same(actual, expected, inputs, "the gradient of {}", when, tight=tight)

    def require_same(
        self,
        actual: Tensor,
        expected: Tensor,
        space: Space,
        what: str,
        when: str,
        *,
        tight: bool = False,
    ) -> None:
        """Fail if `what`, a template for an element of `space`, changes `when` something is so."""
        __tracebackhide__ = True
        if actual.shape != expected.shape:
            raise failure("wrong_gradient", f"the outputs change their shape {when}")
        if torch.equal(actual, expected):
            return
        allowed = self.tolerance.between_runs(expected, tight=tight)
        same = alike(actual, expected)
        excess = ((actual - expected).abs() - allowed).nan_to_num(inf, inf).masked_fill(same, 0)
        worst = int(excess.argmax())
        if excess[worst] <= 0:
            return
        # A difference means nothing if the plain run differs as much from itself.
        require_repeatable_values(self.subject, float(allowed[worst]))
        place = space.place(worst)
        side = "input" if space is self.subject.inputs else "output"
        raise failure(
            "wrong_gradient",
            f"{what.format(element(place.path, place.element))} changes {when}",
            f"then       {float(actual[worst]):.6g}",
            f"otherwise  {float(expected[worst]):.6g}",
            f"allowed difference {float(allowed[worst]):.1e}",
            **{side: place.path, f"{side}_index": place.element},
        )
