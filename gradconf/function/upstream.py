"""Handing a subject to torch's own checker."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import gradcheck

from gradconf.function.subject import Subject

# Adoption replaces this name too, but its stand-in leads a call from the engine back to torch.
torch_gradcheck: Callable[..., bool] = gradcheck  # noqa: GC001


def as_plain_call(
    subject: Subject, columns: range
) -> tuple[Callable[..., Any], tuple[Tensor, ...]]:
    """A function from the tensors in `columns` to a tuple of tensors, and its arguments."""
    binding = subject.binding
    slots = [
        slot
        for slot, part in zip(binding.variables, subject.inputs.parts, strict=True)
        if part.start in columns
    ]
    return subject.as_function_of(slots), tuple(binding.tensors[slot] for slot in slots)
