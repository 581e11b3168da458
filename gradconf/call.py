"""What the checks of one call share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.config.fields import Settings
from gradconf.derivatives import Derivatives
from gradconf.failure import CheckFailed, failure
from gradconf.function.arithmetic import HALVES
from gradconf.function.binding import Binding
from gradconf.function.draws import Draws
from gradconf.function.modes import Forward, Mode, Reverse
from gradconf.function.noise import gradient_noise, value_noise
from gradconf.function.once import once
from gradconf.function.subject import Subject
from gradconf.oracles.rounding import inside
from gradconf.runs import Pair, require_same


class Run(NamedTuple):
    """One forward and one backward pass."""

    value: Tensor
    gradient: Tensor
    is_random: bool = False


class Request(NamedTuple):
    """What the user asked to have checked."""

    func: Callable[..., Any]
    inputs: Any
    kwargs: Mapping[str, Any] = {}
    bind: Callable[..., Binding] = Binding
    reference: Callable[..., Any] | None = None  # the oracle, in place of finite differences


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
        subject.single_use = self.binding.frees_graphs = not settings.check_retain_graph
        self.derivatives = Derivatives(subject, settings, request.reference)
        self.reverse = Reverse(subject, settings.nondet_tol)
        self.draws = Draws(subject.inputs.device, stream=2)

        count = len(self.binding.parameter_slots)
        split = subject.inputs.parts[-count].start if count else subject.inputs.size
        self.argument_columns = range(split)
        self.parameter_columns = range(split, subject.inputs.size)

    @once
    def forward(self) -> Forward:
        return Forward(self.subject)

    @once
    def _coarsest(self) -> torch.dtype:
        """Under autocast, it is the rounding of half precision that another run deals anew."""
        __tracebackhide__ = True
        found = inside(self.subject).dtype
        return found if found in HALVES else self.subject.dtype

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
        return self.reverse.cotangents()

    @once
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

    def variant(self, substitutes: Mapping[int, Tensor], when: str = "in another run") -> Run:
        """A run with other leaves in some slots. Frozen ones get a zero gradient."""
        __tracebackhide__ = True
        subject, _ = self.subject, self.plain
        tensors = subject.with_leaves(substitutes)
        results = subject.run(tensors)
        if change := subject.change_of_form(results):
            raise failure("wrong_output", f"{change} {when}")
        value = subject.outputs.flatten(results)
        gradient = subject.gradient_at(tensors, results, self.cotangents())
        return Run(value, gradient, self.binding.random.has_drawn())

    def require_same_run(self, run: Run, when: str) -> None:
        __tracebackhide__ = True
        if run.is_random and not torch.equal(run.value, self.plain.value):
            return  # another layout or kernel deals out random numbers in another order
        self.require_same_output(run.value, self.plain.value, when)
        self.require_same_gradient(run.gradient, self.plain.gradient, when)

    def require_same_output(self, actual: Tensor, expected: Tensor, when: str) -> None:
        __tracebackhide__ = True
        pair = Pair(self.subject.outputs, actual, expected, "{}", when, cause="wrong_output")
        require_same(
            pair, self.subject, self.settings, lambda: value_noise(self.subject, self._coarsest)
        )

    def require_same_tangent(
        self, actual: Tensor, expected: Tensor, when: str, *, tight: bool = False
    ) -> None:
        __tracebackhide__ = True
        outputs = self.subject.outputs
        pair = Pair(outputs, actual, expected, "the tangent of {}", when, tight)
        require_same(pair, self.subject, self.settings, outputs.zeros)

    def require_same_gradient(
        self,
        actual: Tensor,
        expected: Tensor,
        when: str,
        cotangents: Mapping[int, Tensor] | None = None,
        *,
        tight: bool = False,
    ) -> None:
        """`cotangents` gave the expected gradient, if it is not the plain run's."""
        __tracebackhide__ = True
        subject = self.subject

        def noise() -> Tensor:
            return gradient_noise(
                subject, cotangents or dict(enumerate(self.cotangents())), expected, self._coarsest
            )

        try:
            pair = Pair(subject.inputs, actual, expected, "the gradient of {}", when, tight)
            require_same(pair, subject, self.settings, noise)
        except CheckFailed as error:  # which means nothing if plain passes differ too
            raise self.reverse.unsteadiness or error from None
