"""A check lets go of its tensors as it ends, and does not wait for the garbage collector."""

import gc
import weakref

import pytest
import torch

from gradconf import gradcheck
from tests.functions import leaf, only_narrow, wrong_sine


def sine_on_an_edge(x):
    assert x[0] <= leaf(9)[0] + 1e-7
    return x.sin()


@pytest.mark.parametrize(
    ("func", "dtype", "options"),
    [
        (torch.sin, torch.float64, {"strict": True}),
        (sine_on_an_edge, torch.float64, {}),
        (torch.sin, torch.float32, {"strict": True}),
        (only_narrow(torch.sin), torch.float32, {}),
        (torch.sin, torch.bfloat16, {}),
        (torch.sin, torch.bfloat16, {"reference": torch.sin}),
        (wrong_sine, torch.float64, {}),
    ],
)
def test_no_cycle_holds_the_inputs(func, dtype, options):
    gc.disable()
    try:
        alive = weakref.ref(x := leaf(9, dtype=dtype))
        passed = gradcheck(func, x, raise_exception=False, **options)
        assert passed is (func is not wrong_sine)
        del x
        assert alive() is None
    finally:
        gc.enable()
