"""What the checks of one call share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import Settings
from gradconf.derivatives import Derivatives
from gradconf.failure import failure
from gradconf.function.binding import Binding
from gradconf.function.draws import Draws
from gradconf.function.interruptions import is_interruption
from gradconf.function.layouts import copy_with_strides
from gradconf.function.modes import Forward, Mode, Reverse
from gradconf.function.repeats import distances
from gradconf.function.space import Space
from gradconf.function.stand_ins import dressed_as
from gradconf.function.subject import Subject
from gradconf.runs import Comparer, Run

_NUDGES = (1, 2, 3)  # in units of rounding: each deals out the rounding errors anew


class Request(NamedTuple):
    """What the user asked to have checked."""

    func: Callable[..., Any]
    inputs: Any
    kwargs: Mapping[str, Any] = {}
    bind: Callable[..., Binding] = Binding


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
            request.kwargs,
            cleanup,
            masked=settings.masked,
            parameters=settings.check_parameters,
        )
        self.subject = subject = Subject(self.binding, settings.eps)
        subject.single_use = not settings.check_retain_graph
        self.derivatives = Derivatives(subject, settings)
        self.tolerance = self.derivatives.tolerance
        self.reverse = Reverse(subject, settings.nondet_tol)
        self.draws = Draws(subject.inputs.device, stream=2)

        count = len(self.binding.parameter_slots)
        split = subject.inputs.parts[-count].start if count else subject.inputs.size
        self.argument_columns = range(split)
        self.parameter_columns = range(split, subject.inputs.size)

    @cached_property
    def forward(self) -> Forward:
        return Forward(self.subject)

    @contextmanager
    def derived(self, request: Request, usable: set[str] | None = None) -> Iterator["Call"]:
        """Another call, which starts from this one's state and returns to it."""
        __tracebackhide__ = True
        with ExitStack() as cleanup:
            cleanup.callback(self.subject.forget_results)
            self.binding.reset()
            yield Call(request, self.settings, self.usable if usable is None else usable, cleanup)

    def require_honest_forward(self) -> None:
        """Fail if forward wrote to an input behind autograd's back."""
        __tracebackhide__ = True
        for slot in self.binding.overwritten:
            raise failure(
                "mutation",
                f"forward overwrote {self.binding.paths[slot]}, unseen by autograd",
                "Whatever else uses that tensor gets wrong values or a wrong gradient. Clone it",
                "before writing to it, or declare the write with ctx.mark_dirty.",
                input=self.binding.paths[slot],
            )

    def compare_jacobians(self, mode: Mode, columns: range) -> None:
        __tracebackhide__ = True
        self.require_honest_forward()
        if self.subject.hides_outputs and not self.settings.check_nonzero_grad:
            raise failure("vacuous", "nothing was tested: the function returns no tensor")
        self.derivatives.require_right(mode, columns)

    def cotangents(self) -> list[Tensor]:
        """New copies of the `grad_output`s that the plain run and its variants share."""
        return self.subject.outputs.split(self.reverse.weights.clone())

    @cached_property
    def plain(self) -> Run:
        """The first run on the user's own tensors, to which variants are compared."""
        __tracebackhide__ = True
        return Run(self.subject.value, self.reverse.first[1])

    def gradient(self, cotangents: Mapping[int, Tensor]) -> Tensor:
        """One backward pass from the outputs with these numbers, each tensor as it is given."""
        __tracebackhide__ = True
        results = self.reverse.graph()
        found = self.subject.pull_back([results[n] for n in cotangents], [*cotangents.values()])
        return self.subject.flatten_gradients(found)

    def variant(
        self,
        substitutes: Mapping[int, Tensor],
        when: str = "in another run",
        cotangents: Sequence[Tensor] | None = None,
    ) -> Run:
        """A run with other leaves in some slots. Frozen ones get a zero gradient."""
        __tracebackhide__ = True
        subject, binding, _ = self.subject, self.binding, self.plain
        tensors = subject.substituting(
            {slot: dressed_as(binding.tensors[slot], each) for slot, each in substitutes.items()}
        )
        results = subject.run(tensors)
        if change := subject.change_of_form(results):
            raise failure("wrong_gradient", f"{change} {when}")
        slots = [slot for slot in binding.variables if tensors[slot].requires_grad]
        value = subject.outputs.flatten(results)
        gradients = binding.gradients(results, cotangents or self.cotangents(), tensors, slots)
        found = dict(zip(slots, gradients, strict=True))
        gradient = subject.flatten_gradients([found.get(slot) for slot in binding.variables])
        return Run(value, gradient, binding.random.has_drawn())

    def require_same_run(self, run: Run, when: str) -> None:
        __tracebackhide__ = True
        if run.is_random and not torch.equal(run.value, self.plain.value):
            return  # another layout or kernel deals out random numbers in another order
        self.require_same_output(run.value, self.plain.value, when)
        self.require_same_gradient(run.gradient, self.plain.gradient, when)

    def require_same_output(
        self, actual: Tensor, expected: Tensor, when: str, what: str = "{}", *, tight: bool = False
    ) -> None:
        """`what` is a template for the name of an element, such as "the tangent of {}"."""
        __tracebackhide__ = True
        self._comparer.require_same(actual, expected, self.subject.outputs, what, when, tight=tight)

    def require_same_gradient(
        self, actual: Tensor, expected: Tensor, when: str, *, tight: bool = False
    ) -> None:
        __tracebackhide__ = True
        inputs, what = self.subject.inputs, "the gradient of {}"
        self._comparer.require_same(actual, expected, inputs, what, when, tight=tight)

    @cached_property
    def _comparer(self) -> Comparer:
        return Comparer(self.subject, self.settings, self._noise)

    def _noise(self, space: Space) -> Tensor:
        noise = space.zeros()
        for run in self._nudged_runs:
            side = 1 if space is self.subject.inputs else 0
            noise = torch.maximum(noise, distances(run[side], self.plain[side]))  # type: ignore[arg-type]
        return noise

    @cached_property
    def _nudged_runs(self) -> list[Run]:
        """Runs whose inputs differ in the last digit. One factor for all keeps zeros and ties."""

        def nudged(tensor: Tensor, units: int) -> Tensor:
            factor = 1 - units * torch.finfo(tensor.dtype).eps
            return copy_with_strides(tensor.detach()).mul_(factor)

        binding, runs = self.binding, []
        slots = [slot for slot in binding.variables if slot in binding.kept]
        for units in _NUDGES if "backward_ad" in self.usable else ():
            leaves = {slot: nudged(binding.tensors[slot], units).requires_grad_() for slot in slots}
            try:
                runs.append(
                    self.variant(leaves, cotangents=[nudged(e, units) for e in self.cotangents()])
                )
            except Exception as error:  # the edge of the domain
                if is_interruption(error):
                    raise
        return runs
