"""Handing a subject to torch's own checker."""

from collections.abc import Callable
from importlib import import_module
from inspect import unwrap
from typing import Any

from torch import Tensor

from gradconf.numerics.subject import Subject

# Unwrapped, since adoption may already have put a stand-in there.
torch_gradcheck: Callable[..., bool] = unwrap(
    import_module("torch.autograd.gradcheck").gradcheck,
    stop=lambda function: not hasattr(function, "_gradconf_stand_in"),
)


def as_plain_call(subject: Subject, columns: range) -> tuple[Callable[..., Any], tuple[Tensor, ...]]:
    """A function from the tensors in `columns` to a tuple of tensors, and its arguments."""
    binding = subject.binding
    slots = [
        slot
        for slot, part in zip(binding.variables, subject.inputs.parts, strict=True)
        if part.start in columns
    ]

    def plain(*tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(subject.run(subject.substituting(dict(zip(slots, tensors, strict=True)))))

    return plain, tuple(binding.tensors[slot] for slot in slots)
