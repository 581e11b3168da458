"""Outputs and gradients do not depend on how inputs or `grad_output` lie in memory."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import CheckFailed
from gradconf.function import layouts
from gradconf.function.unsupported import LAYOUT, asking_for
from gradconf.groups import groups, listed, narrowing

_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": Tensor.contiguous,
    "transposed": layouts.transposed,
    "strided with gaps": layouts.strided_with_gaps,
    "at a storage offset": layouts.with_offset,
    "channels-last": layouts.channels_last,
}
_EXPANDED = "expanded (stride 0), as after .sum()"
_ALL = _LAYOUTS | {_EXPANDED: layouts.first_expanded}


def run(call: Call) -> None:
    __tracebackhide__ = True
    refusal: CheckFailed | None = None
    for attempt, group in _attempts(call):
        try:
            narrowing(attempt, group)
        except CheckFailed as error:
            if error.cause != "unsupported":
                raise
            refusal = refusal or error  # a silent difference in a later layout matters more
    if refusal:
        raise refusal


def _attempts(call: Call) -> Iterator[tuple[Callable[[list[int]], None], list[int]]]:
    binding = call.binding
    inputs = {
        slot: _other_layouts(binding.tensors[slot])
        for slot, kept in binding.kept.items()
        if slot not in binding.parameter_slots and not kept.values.is_quantized
    }
    for name, slots in _by_layout(inputs):
        yield partial(_inputs, call, name), slots
    usual = call.cotangents()
    outputs = {n: _other_layouts(t) + [_EXPANDED] * (t.numel() > 1) for n, t in enumerate(usual)}
    known: dict[object, Tensor] = {(False, *outputs): call.plain.gradient}
    for name, group in _by_layout(outputs):
        yield partial(_grad_outputs, call, usual, known, name), group


def _by_layout(possible: Mapping[int, list[str]]) -> Iterator[tuple[str, list[int]]]:
    for name in _ALL:
        for group in groups([each for each, names in possible.items() if name in names]):
            yield name, group


def _other_layouts(usual: Tensor) -> list[str]:
    if not usual.numel():
        return []
    return [*_layouts_beside(usual.shape, usual.stride(), int(usual.storage_offset() > 0))]


@lru_cache(maxsize=256)
def _layouts_beside(shape: torch.Size, strides: tuple[int, ...], offset: int) -> tuple[str, ...]:
    """The names of those that differ from this one and from each other."""

    def form(strides: tuple[int, ...], offset: int) -> object:
        return *(s for s, length in zip(strides, shape, strict=True) if length > 1), offset > 0

    found = {form(strides, offset): ""}
    usual = torch.empty_strided(shape, strides, dtype=torch.uint8, device="cpu")
    for name, lay_out in _LAYOUTS.items():
        other = lay_out(usual.clone())
        found.setdefault(form(other.stride(), int(other.storage_offset())), name)
    return tuple(found.values())[1:]


def _inputs(call: Call, name: str, slots: list[int]) -> None:
    __tracebackhide__ = True
    binding = call.binding
    what = f"{listed([binding.paths[slot] for slot in slots])} is {name}"
    substitutes = {
        slot: _ALL[name](binding.kept[slot].values.clone())
        .detach()
        .requires_grad_(binding.tensors[slot].requires_grad)
        for slot in slots
    }
    with asking_for(f"a call in which {what}", LAYOUT):
        run = call.variant(substitutes, f"when {what}")
    call.require_same_run(run, f"when {what}")


def _grad_outputs(
    call: Call, usual: list[Tensor], known: dict[object, Tensor], name: str, outputs: list[int]
) -> None:
    """`known` holds the gradients from contiguous `grad_output`s, which several layouts share."""
    __tracebackhide__ = True
    paths = [call.subject.outputs.parts[output].path for output in outputs]
    what = f"the grad_output of {listed(paths)} is {name}"
    laid_out = {output: _ALL[name](usual[output].clone()) for output in outputs}
    copies = {n: each.clone(memory_format=torch.contiguous_format) for n, each in laid_out.items()}
    key = name == _EXPANDED, *outputs  # only that layout has other values
    if key not in known:
        known[key] = call.gradient({n: each.clone() for n, each in copies.items()})
    with asking_for(f"a call in which {what}", f"{LAYOUT}|single memory location"):
        actual = call.gradient(laid_out)
    call.require_same_gradient(actual, known[key], f"when {what}", copies)
