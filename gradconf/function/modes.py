"""The two ways in which autograd multiplies by the Jacobian."""

import warnings
from collections.abc import Sequence
from functools import cache, cached_property
from math import inf

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradconf.failure import failure, overwritten
from gradconf.function.binding import same_kind
from gradconf.function.draws import Draws
from gradconf.function.space import alike, largest
from gradconf.function.subject import Subject


class Reverse:
    """Backward passes through one graph, from one output at a time."""

    def __init__(self, subject: Subject, nondet_tol: float) -> None:
        self.subject = subject
        self._nondet_tol = nondet_tol

    @cached_property
    def first(self) -> tuple[Tensor, Tensor]:
        """The weights over all outputs, and the gradient, of the first backward pass."""
        __tracebackhide__ = True
        outputs = self.subject.outputs
        weights = Draws(outputs.device, stream=3).vector(outputs.size)
        return weights, self.pull(weights)

    def pull(self, weights: Tensor) -> Tensor:
        """`weights @ J`, with weights over the elements of all outputs."""
        __tracebackhide__ = True
        subject = self.subject
        cotangents = subject.outputs.split(weights.clone())
        return subject.flatten_gradients(subject.pull_back(subject.results, cotangents))

    def product(self, output: int, weights: Tensor, *, twice: bool = False) -> Tensor:
        """`weights @ J`, with weights over the elements of one output."""
        __tracebackhide__ = True
        subject = self.subject
        part = subject.outputs.parts[output]
        cotangent = part.shaped(weights.clone())  # a faulty backward may write to it
        gradients = subject.pull_back([subject.results[output]], [cotangent])
        gradient = subject.flatten_gradients(gradients)
        if twice:
            again = self.product(output, weights)
            if not torch.equal(gradient, again):
                require_inputs_intact(subject)
                what = f"backward passes from {part.path}"
                require_repeatable(what, gradient, again, self._nondet_tol)
        return gradient

    def row(self, position: int, *, twice: bool = False) -> Tensor:
        __tracebackhide__ = True
        outputs = self.subject.outputs
        output = outputs.part_at(position)
        part = outputs.parts[output]
        return self.product(output, outputs.of(part, outputs.unit(position)), twice=twice)

    def entries(self, rows: range, column: int) -> Tensor:
        return torch.stack([self.row(row)[column] for row in rows])


class Forward:
    """Evaluations with dual numbers."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.captured: list[int] | None = None  # known after the first evaluation
        self._needs_history = False

    def product(self, direction: Tensor) -> Tensor:
        """`J @ direction`."""
        __tracebackhide__ = True
        subject = self.subject
        return subject.outputs.flatten(self.push(subject.inputs.split(direction.clone())))

    def entries(self, rows: range, column: int) -> Tensor:
        return self.product(self.subject.inputs.unit(column))[rows.start : rows.stop]

    def push(self, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The outputs' tangents. An input whose tangent is `None` is passed as a plain tensor."""
        __tracebackhide__ = True
        subject, binding = self.subject, self.subject.binding
        load_forward_ad()
        with forward_ad.dual_level():
            duals = {
                slot: self._dual(slot, tangent)
                for slot, tangent in zip(binding.variables, tangents, strict=True)
            }
            try:
                result = binding.call(subject.substituting(duals))
            except Exception:
                if self._needs_history:
                    raise
                # It may take a gradient itself, or use an inference kernel when none is needed.
                self._needs_history = True
            else:
                if self.captured is None:
                    self.captured = binding.reached_directly(result, binding.variables)
                    if self.captured:
                        result = None
                if result is not None:
                    return [forward_ad.unpack_dual(each).tangent for each in subject.pick(result)]
        return self.push(tangents)

    def _dual(self, slot: int, tangent: Tensor | None) -> Tensor:
        leaf = self.subject.binding.tensors[slot]
        plain = leaf.detach().requires_grad_(self._needs_history)
        if tangent is None:
            return same_kind(leaf, plain)
        dual: Tensor = forward_ad.make_dual(plain, tangent)
        # A Parameter, or the very tensor that a closure holds, gains a tangent only by a write.
        if slot in (self.captured or ()):
            self.subject.forget_results()
        elif isinstance(leaf, torch.nn.Parameter) and slot < self.subject.binding.argument_count:
            leaf = torch.nn.Parameter(leaf.detach().clone())
        else:
            return dual
        with torch.no_grad():
            return leaf.copy_(dual.clone())


Mode = Reverse | Forward


@cache
def load_forward_ad() -> None:
    """The first dual number makes torch script its own rules, which warns."""
    with warnings.catch_warnings(), forward_ad.dual_level():
        warnings.filterwarnings("ignore", message=r".*torch\.jit\.script")
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


def require_inputs_intact(subject: Subject) -> None:
    __tracebackhide__ = True
    for slot in subject.binding.restore():
        subject.forget_results()
        raise overwritten(subject.binding.paths[slot])


def require_repeatable_values(subject: Subject, nondet_tol: float) -> None:
    __tracebackhide__ = True
    again = subject.outputs.flatten(subject.run(subject.binding.tensors))
    require_repeatable("calls with the same inputs", subject.value, again, nondet_tol)


def require_repeatable(what: str, first: Tensor, second: Tensor, nondet_tol: float) -> None:
    __tracebackhide__ = True
    same = alike(first, second)
    spread = largest((first - second).nan_to_num(inf, inf, inf).masked_fill(same, 0))
    if spread > nondet_tol:
        raise failure(
            "nondeterministic",
            f"two {what} differ by {spread:.1e} (nondet_tol={nondet_tol:g})",
            f"If that is expected, nondet_tol={10 * spread:.0e} would cover it.",
        )
