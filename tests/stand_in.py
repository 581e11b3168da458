"""An imitation of an accelerator. It refuses to mix with the CPU, and counts the traffic.

It is slow, and has no autocast, sparse layouts, NumPy views or changes of shape in place.
"""

from collections import Counter
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradconf.function import space

aten = torch.ops.aten
DEVICE = torch.device("lazy", 0)  # torch itself computes shapes on "meta"
CPU = torch.device("cpu")
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OnDevice(torch.Tensor):
    """Says that it is on another device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        torch._C._set_conj(tensor, held.is_conj())
        torch._C._set_neg(tensor, held.is_neg())
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def new_tensor(self, values, **options):
        return _tensor(values, **{"dtype": self.dtype, "device": DEVICE} | options)

    def tolist(self):
        return self.detach().cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _Kernels(has_float64=True).__torch_dispatch__(func, types, args, kwargs)


def _tensors_in(arguments):
    lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
    return [each for items in lists for each in items if isinstance(each, torch.Tensor)]


class _Kernels(TorchDispatchMode):
    def __init__(self, has_float64):
        super().__init__()
        self.has_float64, self.traffic = has_float64, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = _tensors_in((*args, *kwargs.values()))
        there = {id(each.held): each for each in given if isinstance(each, OnDevice)}
        stays = bool(there)
        if kwargs.get("device") is not None:
            stays = kwargs["device"] == DEVICE
        if not (there or stays):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        self._account(func, given, stays)
        args, kwargs = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
        result = func(*args, **kwargs)
        if func is aten.copy_.default:
            return given[0]

        def placed(held):
            held = torch.zeros_like(held) if held._is_zerotensor() else held
            if not self.has_float64 and held.dtype in (torch.float64, torch.complex128):
                raise TypeError("this device has no float64")
            return there[id(held)] if id(held) in there else OnDevice(held)

        return tree_map_only(torch.Tensor, placed, result) if stays else result

    def _account(self, func, given, stays):
        here = [each for each in given if each.device == CPU]
        operator = func.overloadpacket
        if operator in (aten._to_copy, aten.copy_):
            if (given[0].device if operator is aten.copy_ else DEVICE if stays else CPU) == CPU:
                self.traffic["synchronisations"] += 1
            elif here:
                self.traffic["uploads"] += 1
        elif operator in _INDEXING and given[0].device == DEVICE:
            self.traffic["uploads"] += sum(each.dim() > 0 for each in here)
            self.traffic["synchronisations"] += any(e.dtype == torch.bool for e in given[1:])
        elif any(each.dim() for each in here) and "like" not in func.__name__:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
        elif _WAITING & {*func.tags}:
            self.traffic["synchronisations"] += 1


def _tensor(values, *, device=None, requires_grad=False, make=torch.tensor, **options):
    """`torch.tensor` fills its result below the dispatcher, where the device does not exist."""
    made = make(values, device=CPU, **options).to(device or torch.empty(0).device)
    return made.requires_grad_(requires_grad)


@contextmanager
def stand_in(has_float64=True):
    """Inside, `DEVICE` computes. Yields the counts of synchronisations and uploads."""
    space._has_float64.cache_clear()
    try:
        with (
            mock.patch.object(torch, "tensor", _tensor),
            mock.patch.object(torch, "lazy", ModuleType("lazy"), create=True),  # for checkpoints
            _Kernels(has_float64) as kernels,
        ):
            yield kernels.traffic
    finally:
        space._has_float64.cache_clear()
