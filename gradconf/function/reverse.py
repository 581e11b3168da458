"""Reverse mode: products of a row vector with the Jacobian."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from gradconf.failure import CheckFailed, element, failure, overwritten
from gradconf.function.draws import Draws
from gradconf.function.interruptions import is_interruption
from gradconf.function.once import once
from gradconf.function.repeats import Spread, spread_of, unsteady
from gradconf.function.space import copy_of, dense
from gradconf.function.spreads import cause_of_spread
from gradconf.function.state import same_values
from gradconf.function.subject import Subject
from gradconf.function.unsupported import asking_for, summary

# Rows that are computed twice where dense passes differ in their last digits. Two orders of one
# long sum agree about one time in five, so all of these agree by chance in under 1 of 100,000.
_REPEATED_ROWS = 8

Result = TypeVar("Result")


class Reverse:
    """Backward passes at the user's inputs. The one in `opening` comes before all others."""

    def __init__(self, subject: Subject, nondet_tol: float) -> None:
        self.subject = subject
        # Known after `opening`, and raised by the checks that they belong to.
        self.unsteadiness: CheckFailed | None = None
        self.second_pass_fault: CheckFailed | None = None
        self._nondet_tol = nondet_tol
        self._observed: list[Tensor | None] | None = None
        self._current_at = subject.binding.evaluations  # the last one at the user's inputs

    @once
    def weights(self) -> Tensor:
        """The dense `grad_output` of the first backward pass, over all outputs."""
        return self._drawn.double()

    def cotangents(self) -> list[Tensor]:
        """The same, as new tensors."""
        return [each.clone() for each in self._cotangents]

    @once
    def opening(self) -> list[Tensor | None]:
        """The gradients of the very first backward pass, the one training makes.

        It is repeated once, which decides whether a graph can serve more than one pass.
        """
        __tracebackhide__ = True
        if self._observed is None:
            with asking_for("reverse-mode AD"):
                self.observed(self._results(), self.cotangents())
        assert self._observed is not None
        again = self._second(self._gradients)
        if isinstance(again, Exception) or not all(map(_is_repeat, self._observed, again)):
            flatten = self.subject.inputs.flatten
            try:
                second = again if isinstance(again, Exception) else flatten(again)
                self._explain(flatten(self._observed), second)
            except CheckFailed as error:
                if error.cause != "nondeterministic":
                    raise
                self.unsteadiness = error
        return self._observed

    @once
    def first(self) -> tuple[Tensor, Tensor]:
        """The weights and the gradient of the opening pass."""
        __tracebackhide__ = True
        return self.weights, self.subject.inputs.flatten(self.opening, may_share=True)

    def require_repeatable(self) -> None:
        __tracebackhide__ = True
        _ = self.opening
        if self.unsteadiness:
            raise self.unsteadiness

    def observed(self, results: list[Tensor], cotangents: list[Tensor]) -> None:
        """A pass with `cotangents()` that the caller watches. It may serve as the opening."""
        __tracebackhide__ = True
        gradients = self.subject.counted(self.subject.pull_back(results, cotangents))
        if self._observed is None:
            self._observed = [None if each is None else copy_of(each) for each in gradients]

    def graph(self) -> list[Tensor]:
        """The outputs, for one `subject.pull_back` that is not the first."""
        __tracebackhide__ = True
        _ = self.opening
        return self._results()

    def pull(self, weights: Tensor, *, copies: bool = True) -> Tensor:
        """`weights @ J`, with weights over the elements of all outputs.

        Without `copies` a faulty backward may spoil the weights, and the next pass the result.
        """
        __tracebackhide__ = True
        subject = self.subject
        cotangents = subject.outputs.split(weights.clone() if copies else weights)
        gradients = subject.pull_back(self.graph(), cotangents)
        return subject.flatten_gradients(gradients, may_share=not copies)

    def product(self, output: int, weights: Tensor) -> Tensor:
        """`weights @ J`, with weights over the elements of one output."""
        __tracebackhide__ = True
        _ = self.opening
        return self._product(output, weights)

    def row(self, position: int) -> Tensor:
        __tracebackhide__ = True
        _ = self.opening
        return self._row(position)

    def _results(self) -> list[Tensor]:
        """The graph, with any workspace that calls share as a call at the user's inputs leaves it.

        Torch's steps are too small to spoil one, and ours are not. The old graph stays, so that
        autograd's version check objects to an overwritten workspace as it does under torch.
        """
        __tracebackhide__ = True
        subject, binding = self.subject, self.subject.binding
        before = binding.evaluations
        # Torch's own operators save what they need in the graph.
        is_stale = self._current_at != before and (binding.functions or binding.modules.is_volatile)
        if is_stale and (subject.single_use or binding.modules.is_volatile):
            subject.forget_results()
        results = subject.results
        if is_stale and before == binding.evaluations:
            binding.call(binding.tensors)
        self._current_at = binding.evaluations
        return results

    def _product(self, output: int, weights: Tensor) -> Tensor:
        __tracebackhide__ = True
        subject = self.subject
        cotangent = subject.outputs.parts[output].shaped(weights.clone())
        return subject.flatten_gradients(subject.pull_back([self._results()[output]], [cotangent]))

    def _row(self, position: int) -> Tensor:
        __tracebackhide__ = True
        outputs = self.subject.outputs
        output = outputs.part_at(position)
        return self._product(output, outputs.of(outputs.parts[output], outputs.unit(position)))

    @once
    def _drawn(self) -> Tensor:
        outputs = self.subject.outputs
        is_double = any(part.dtype.to_real() is torch.float64 for part in outputs.parts)
        dtype = torch.float64 if is_double else torch.float32
        return Draws(outputs.device, stream=3).vector(outputs.size, dtype)

    @once
    def _cotangents(self) -> list[Tensor]:
        return self.subject.outputs.split(self._drawn)

    def _gradients(self) -> Sequence[Tensor | None]:
        __tracebackhide__ = True
        return self.subject.counted(self.subject.pull_back(self._results(), self.cotangents()))

    def _dense(self) -> Tensor:
        __tracebackhide__ = True
        return self.subject.inputs.flatten(self._gradients())

    def _second(self, backward: Callable[[], Result]) -> Result | Exception:
        __tracebackhide__ = True
        try:
            return backward()
        except Exception as error:
            if self.subject.single_use or is_interruption(error):
                raise
            return error

    def _spread(self, first: Tensor, second: Tensor) -> Spread:
        return spread_of(self.subject.inputs, first, second, self.subject.dtype)

    def _agree(self, first: Tensor, second: Tensor | Exception) -> bool:
        if isinstance(second, Exception):
            return False
        spread = self._spread(first, second)
        return spread.is_rounding or spread.amount <= self._nondet_tol

    def _explain(self, first: Tensor, second: Tensor | Exception) -> None:
        """Raise, or let the check go on, after a second pass that did not repeat the first."""
        __tracebackhide__ = True
        subject = self.subject
        if isinstance(second, Tensor) and self._spread(first, second).amount <= self._nondet_tol:
            return
        require_inputs_intact(subject)
        if self._agree(first, second):
            self._repeat_rows()
            return
        fresh, has_drawn = self._on_a_new_graph()
        if self._agree(first, fresh):
            if not subject.single_use and not self._agree(
                fresh, again := self._second(self._dense)
            ):
                subject.forget_results()
                # Random numbers in backward repeat after a new forward only since we reset them.
                if isinstance(again, Exception) or not has_drawn:
                    subject.single_use = True
                    self.second_pass_fault = self._used_up(fresh, again)
                    return
                second = again
            other = second if isinstance(second, Tensor) else fresh
        else:
            require_repeatable_values(subject, self._nondet_tol, beyond_rounding=True)
            if self._agree(fresh, self._on_a_new_graph()[0]):
                raise failure(
                    "nondeterministic",
                    "the very first backward pass differs from all later ones by "
                    f"{self._spread(first, fresh).amount:.1e}",
                    "Look for what only a first call does, such as filling a cache, or an",
                    "autotuner whose trial runs add to the result.",
                )
            other = fresh
        raise self._unsteady("backward passes", self._spread(first, other))

    def _unsteady(self, what: str, spread: Spread) -> CheckFailed:
        cause = cause_of_spread(self.subject, self.weights)
        return unsteady(what, spread, self._nondet_tol, cause)

    def _on_a_new_graph(self) -> tuple[Tensor, bool]:
        """A first pass after another forward, and whether it drew random numbers."""
        __tracebackhide__ = True
        subject = self.subject
        subject.forget_results()
        _, before = self._results(), subject.binding.random.position()
        return self._dense(), subject.binding.random.position() != before

    def _repeat_rows(self) -> None:
        """Atomic adds reorder a dense sum, but torch repeats rows, where most terms are zero."""
        __tracebackhide__ = True
        outputs = self.subject.outputs
        evenly = [(outputs.size - 1) * n // (_REPEATED_ROWS - 1) for n in range(_REPEATED_ROWS)]
        # Rows that are spread evenly would pass over a small output, such as a loss.
        smallest = sorted((part.size, part.start) for part in outputs.parts if part.size)
        for position in (*evenly, *(start for _, start in smallest[:_REPEATED_ROWS])):
            spread = self._spread(self._row(position), self._row(position))
            if spread.amount > self._nondet_tol:
                what = f"backward passes from {outputs.place(position).path}"
                raise self._unsteady(what, spread)

    def _used_up(self, first: Tensor, second: Tensor | Exception) -> CheckFailed:
        need = "A second loss, or retain_graph=True, needs what forward saved to stay as it is."
        if isinstance(second, Exception):
            headline = "a second backward pass through one graph raises, though the first works"
            fault = failure("unsupported", headline, summary(second), need)
            fault.__cause__ = second
            return fault
        apart = (first - second).abs().nan_to_num(torch.inf)
        place = self.subject.inputs.place(worst := int(apart.argmax()))
        return failure(
            "wrong_gradient",
            "a second backward pass through one graph does not repeat the first",
            f"gradient of {element(place.path, place.element)}: "
            f"first {float(first[worst]):.6g}, second {float(second[worst]):.6g}",
            need,
            'If a graph is meant for one use, say so with gradconf.disable("retain_graph").',
            input=place.path,
            input_index=place.element,
        )


def _is_repeat(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return same_values(first, dense(second))


def require_inputs_intact(subject: Subject) -> None:
    __tracebackhide__ = True
    for slot in subject.binding.restore():
        subject.forget_results()
        raise overwritten(subject.binding.paths[slot])


def require_repeatable_values(
    subject: Subject, nondet_tol: float, *, beyond_rounding: bool = False
) -> None:
    """Fail if another call gives other outputs."""
    __tracebackhide__ = True
    results = subject.run(subject.binding.tensors)
    if change := subject.change_of_form(results):
        raise failure("nondeterministic", f"{change} between two calls with the same inputs")
    outputs = subject.outputs
    spread = spread_of(outputs, subject.value, outputs.flatten(results), subject.dtype)
    if spread.amount > nondet_tol and not (beyond_rounding and spread.is_rounding):
        raise unsteady("calls with the same inputs", spread, nondet_tol, cause_of_spread(subject))
