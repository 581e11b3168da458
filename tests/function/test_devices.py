"""What other devices need, tried on stand-ins."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from gradconf import gradcheck
from gradconf.function import space
from tests.functions import failure_of, leaf, scaled_gradient

DEVICE = torch.device("meta")


class OnDevice(torch.Tensor):
    """Says that it is on another device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype in (torch.float64, torch.complex128):
            raise TypeError("this device has no float64")
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        stays = any(isinstance(each, cls) for each in tree_leaves(args))
        if kwargs.get("device") is not None:
            stays, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        args, kwargs = tree_map(lambda e: e.held if isinstance(e, cls) else e, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map(lambda e: cls(e) if stays and torch.is_tensor(e) else e, result)


class SinglePrecisionDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return OnDevice.__torch_dispatch__(func, types, args, kwargs)


def test_a_device_without_float64(request):
    space._work_device.cache_clear()
    request.addfinalizer(space._work_device.cache_clear)
    x = OnDevice(leaf(12, dtype=torch.float32).detach()).requires_grad_()
    with SinglePrecisionDevice():
        assert gradcheck(torch.sin, x, check_noncontiguous=True, check_mutation=True)
        assert failure_of(lambda x: scaled_gradient(x, 2).sin(), x).cause == "wrong_gradient"


@pytest.mark.parametrize("is_started", [True, False])
@pytest.mark.parametrize("name", ["xpu", torch._C._get_privateuse1_backend_name()])
def test_generators_of_devices_that_hold_no_input(name, is_started, monkeypatch):
    if name != "xpu":  # torch parses this name only once a backend has claimed it
        monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "ipu")
        name = "ipu"
    generators, started = [torch.Generator(), torch.Generator()], [is_started]
    backend = SimpleNamespace(
        is_initialized=lambda: started[-1],
        device_count=lambda: 2,
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    monkeypatch.setitem(vars(torch), name, backend)

    def func(x):
        started.append(True)
        return x * torch.rand(3, generator=generators[1])

    before = generators[1].get_state()
    assert gradcheck(func, leaf(3))
    assert torch.equal(generators[1].get_state(), before) == is_started
