"""Which parameters of a reference are its copies of the function's."""

from functools import partial

import torch
from torch import Tensor, nn

from gradconf.function.binding import Binding
from gradconf.function.modules import Weight
from gradconf.function.reach import held_by


def partners_in(reference: object, binding: Binding) -> dict[int, Weight]:
    """For a parameter's slot, the one with its values. Among several, the name decides."""
    slots = [slot for slot in binding.parameter_slots if slot in binding.kept]
    if not slots:
        return {}
    free = _parameters(reference, {id(each) for each in binding.tensors})
    found: dict[int, Weight] = {}
    for slot in slots:
        is_copy = partial(_is_copy, binding.values(slot))
        named = [each for each in free if binding.paths[slot].endswith(f".{each.path}")]
        if len(chosen := [*filter(is_copy, named)] or [*filter(is_copy, free)]) == 1:
            found[slot] = chosen[0]
    claims = [id(each) for each in found.values()]
    return {slot: each for slot, each in found.items() if claims.count(id(each)) == 1}


def _parameters(reference: object, shared: set[int]) -> list[Weight]:
    found: dict[int, Weight] = {}
    for held in held_by(reference, ()):
        modules = held.thing.named_modules() if isinstance(held.thing, nn.Module) else ()
        for path, module in modules:
            for name, tensor in module.named_parameters(recurse=False):
                if id(tensor) not in shared and isinstance(module._parameters, dict):
                    weight = Weight(f"{path}.{name}".lstrip("."), tensor, [])
                    found.setdefault(id(tensor), weight).places.append((module._parameters, name))
    return list(found.values())


def _is_copy(values: Tensor, weight: Weight) -> bool:
    tensor = weight.tensor
    if nn.parameter.is_lazy(tensor) or (tensor.shape, tensor.layout) != (
        values.shape,
        values.layout,
    ):
        return False
    return torch.equal(tensor.detach().to(values), values)
