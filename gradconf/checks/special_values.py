"""The derivatives are right at zeros, ties and large values, where the function is smooth."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.config.fields import Layer, resolve
from gradconf.elsewhere import compare, is_bug, is_clear, movable_slots, moved
from gradconf.function.attempts import attempt, overriding
from gradconf.function.repeats import finite_size
from gradconf.groups import groups, is_few, listed
from gradconf.trials import advising

# Beyond the logarithm of the largest number, so that `exp` overflows: 710 in float64, 89 in float32
# and bfloat16, and 11 in float16.
_LARGE = {torch.float64: 1000, torch.float16: 20}
_USUALLY_LARGE = 100
# These points are badly conditioned: at a constant row, torch's float32 layer_norm was measured at
# eight times the error that is allowed beside its float64 version.
_CONDITION = 16
_ADVICE = (
    "Padding, dead units and growing logits bring such values. If a branch of torch.where is not",
    "finite there, give that branch a harmless input too.",
)


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" not in call.usable:
        return
    looser = {"reference_factor": _CONDITION * call.settings.reference_factor}
    lenient = resolve((*call.settings.layers, Layer(looser, "special_values")))
    tried: list[dict[int, Tensor]] = []
    for when, values in _points(call):
        changed = {s: t for s, t in values.items() if not torch.equal(t, call.binding.values(s))}
        if not changed or any(_are_same(changed, each) for each in tried):
            continue
        tried = [*tried[-1:], changed]
        shows = f"This shows when {when}, where the function is finite and smooth."
        with (
            advising(shows, *_ADVICE),
            overriding(call, "settings", lenient),
            moved(call, changed) as other,
        ):
            if other and is_bug(error := attempt(compare, other)) and is_clear(error, call, other):
                raise error


def _are_same(first: dict[int, Tensor], second: dict[int, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[s], second[s]) for s in first)


def _points(call: Call) -> Iterator[tuple[str, dict[int, Tensor]]]:
    binding, slots = call.binding, movable_slots(call)
    for group in groups(slots):
        name = listed([binding.paths[slot] for slot in group])
        for what, change in _CHANGES.items():
            yield f"{name} has {what}", {slot: change(binding.values(slot)) for slot in group}
    for first, second in pairwise(slots) if is_few(slots) else ():
        one, other = binding.values(first), binding.values(second)
        if (one.shape, one.dtype) == (other.shape, other.dtype):  # as a perfect prediction is
            yield f"{binding.paths[second]} equals {binding.paths[first]}", {second: one}


def _in_rows(edit: Callable[[Tensor], object]) -> Callable[[Tensor], Tensor]:
    """Edit a copy, seen as a matrix whose rows run along the last dimension."""

    def change(values: Tensor) -> Tensor:
        copy = values.clone(memory_format=torch.contiguous_format)
        edit(copy.view(-1, values.shape[-1] if values.dim() else 1))
        return copy

    return change


def _enlarged(values: Tensor) -> Tensor:
    size = finite_size(magnitudes := values.abs())
    large = _LARGE.get(magnitudes.dtype, _USUALLY_LARGE)
    # These may be probabilities, and a device answers one above 1 with an assert that is fatal.
    is_risky = values.device.type != "cpu" and size <= 1 and torch.equal(values, magnitudes)
    return values if is_risky or not 0 < size < large else values / size * large


_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "a first row of zeros": _in_rows(lambda rows: rows[0].zero_()),
    "a first element of zero": _in_rows(lambda rows: rows[0, 0].zero_()),
    "a first row of equal elements": _in_rows(lambda rows: rows[0].fill_(rows[0, 0].item())),
    "two equal rows": _in_rows(lambda rows: rows[1:2].copy_(rows[:1])),
    "large magnitudes": _enlarged,
}
