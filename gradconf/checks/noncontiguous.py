"""Outputs and gradients do not depend on how inputs or `grad_output` lie in memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import CheckFailed
from gradconf.function import layouts
from gradconf.function.unsupported import unsupported

_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": Tensor.contiguous,
    "transposed": layouts.transposed,
    "strided with gaps": layouts.strided_with_gaps,
    "at a storage offset": layouts.with_offset,
    "channels-last": layouts.channels_last,
}


def run(call: Call) -> None:
    __tracebackhide__ = True
    refusal: tuple[str, Exception] | None = None
    for what, attempt in _attempts(call):
        try:
            attempt(f"when {what}")
        except CheckFailed:
            raise
        except Exception as error:  # a silent difference in a later layout matters more
            refusal = refusal or (what, error)
    if refusal:
        raise unsupported(f"a call in which {refusal[0]}", refusal[1]) from refusal[1]


def _attempts(call: Call) -> Iterator[tuple[str, Callable[[str], None]]]:
    binding = call.binding
    for slot, values in binding.saved.items():
        if slot not in binding.parameter_slots and not values.is_quantized:
            for name, laid_out in _other_layouts(values, binding.tensors[slot]):
                yield f"{binding.paths[slot]} is {name}", partial(_input, call, slot, laid_out)
    for output, part in enumerate(call.subject.outputs.parts):
        usual = call.cotangents[output]
        for name, laid_out in _other_layouts(usual, usual):
            attempt = partial(_grad_output, call, output, laid_out)
            yield f"the grad_output of {part.path} is {name}", attempt
        if usual.numel() > 1:
            attempt = partial(_grad_output, call, output, layouts.first_expanded(usual))
            yield f"the grad_output of {part.path} is expanded (stride 0), as after .sum()", attempt


def _other_layouts(values: Tensor, usual: Tensor) -> Iterator[tuple[str, Tensor]]:
    def form(tensor: Tensor) -> object:
        strides = [s for s, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
        return (*strides, tensor.storage_offset() > 0)

    seen = {form(usual)}
    for name, lay_out in _LAYOUTS.items() if values.numel() else ():
        laid_out = lay_out(values.clone())
        if form(laid_out) not in seen:
            seen.add(form(laid_out))
            yield name, laid_out


def _input(call: Call, slot: int, laid_out: Tensor, when: str) -> None:
    __tracebackhide__ = True
    substitute = laid_out.detach().requires_grad_(slot in call.binding.variables)
    call.require_same_run(call.variant({slot: substitute}), when)


def _grad_output(call: Call, output: int, laid_out: Tensor, when: str) -> None:
    __tracebackhide__ = True
    results = [call.subject.results[output]]
    expected = call.gradient(results, [laid_out.clone(memory_format=torch.contiguous_format)])
    call.require_same_gradient(call.gradient(results, [laid_out]), expected, when)
