"""Forward mode: products of the Jacobian with a column vector."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from gradconf.failure import failure
from gradconf.function.interruptions import is_interruption
from gradconf.function.stand_ins import dressed_as, with_attributes
from gradconf.function.subject import Subject


class Forward:
    """Evaluations with dual numbers."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.captured: set[int] | None = None  # known after the first evaluation
        # Unless an input requires a gradient, a `custom_op` silently drops its tangent.
        functions: set[Any] = subject.binding.functions
        self._needs_history = any(each.jvp is Function.jvp for each in functions)

    def product(self, direction: Tensor) -> Tensor:
        """`J @ direction`."""
        __tracebackhide__ = True
        subject = self.subject
        tangents = self.push(subject.inputs.split(direction.clone()))
        for part, each in zip(subject.outputs.parts, tangents, strict=True):
            is_complex = each is not None and each.is_complex()
            if each is not None and is_complex and not part.dtype.is_complex and each.imag.any():
                raise failure(
                    "wrong_gradient",
                    f"{part.path} is real, but its tangent has an imaginary part",
                    output=part.path,
                )
        return subject.outputs.flatten(tangents)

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
            except Exception as error:
                if self._needs_history or is_interruption(error):
                    raise
                # It may take a gradient itself, or use an inference kernel when none is needed.
                self._needs_history = True
            else:
                is_first = self.captured is None
                if is_first:
                    self.captured = set(binding.reached_directly(result, binding.variables))
                if not (is_first and self.captured):  # those had no tangent yet
                    return [forward_ad.unpack_dual(each).tangent for each in subject.pick(result)]
        return self.push(tangents)

    def _dual(self, slot: int, tangent: Tensor | None) -> Tensor:
        binding = self.subject.binding
        leaf = binding.tensors[slot]
        if slot in binding.forms:
            raise NotImplementedError(f"{binding.paths[slot]} is not strided, so it has no dual")
        plain = leaf.detach().requires_grad_(self._needs_history)
        if tangent is None:
            return dressed_as(leaf, plain)
        dual: Tensor = forward_ad.make_dual(plain, tangent)
        # A Parameter, or the very tensor that a closure holds, gains a tangent only by a write.
        if slot in (self.captured or ()):
            self.subject.forget_results()
        elif isinstance(leaf, torch.nn.Parameter) and slot < binding.argument_count:
            leaf = dressed_as(leaf, leaf.detach().clone().requires_grad_())
        else:
            return with_attributes(leaf, dual)
        with torch.no_grad():
            return leaf.copy_(dual.clone())


@cache
def load_forward_ad() -> None:
    """The first dual number makes torch script its own rules, which warns and needs the JIT."""
    jit = torch.jit._state._enabled  # a suite that turns it off has no public way either
    with warnings.catch_warnings(), forward_ad.dual_level(), ExitStack() as undo:
        undo.callback(setattr, jit, "enabled", jit.enabled)
        jit.enabled = True
        warnings.filterwarnings("ignore", message=r".*torch\.jit\.script")
        forward_ad.make_dual(torch.zeros((), device="cpu"), torch.zeros((), device="cpu"))
