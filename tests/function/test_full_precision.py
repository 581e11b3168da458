"""TF32, tried on a stand-in that rounds the operands of products while torch's flags allow it."""

import itertools
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.nn.functional import conv1d
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradconf import gradcheck, gradgradcheck
from gradconf.function.full_precision import use_full_precision
from tests.functions import failure_of, leaf, scaled_gradient

backends, aten = torch.backends, torch.ops.aten
HAS_LEVELS = hasattr(backends, "fp32_precision")
PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")] * HAS_LEVELS
LEAVES = [("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul"), ("mkldnn", "matmul")] * HAS_LEVELS
OLD_FLAGS = [
    lambda: backends.cudnn.allow_tf32,
    lambda: backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
]


def set_level(level, value):
    torch._C._set_fp32_precision_setter(*level, value)


def levels():
    return [torch._C._get_fp32_precision_getter(*level) for level in LEAVES]


def old_flags():
    def read(flag):
        try:
            return flag()
        except RuntimeError:
            return "mixed"

    return [read(flag) for flag in OLD_FLAGS]


def reset():
    torch._C._set_cudnn_allow_tf32(True)
    torch.set_float32_matmul_precision("highest")
    for level in PARENTS + LEAVES[2:]:
        set_level(level, "none")


@pytest.fixture(autouse=True)
def _cuda_has_started(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    yield
    reset()


class TensorCores(TorchDispatchMode):
    has_rounded = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = func.overloadpacket
        if (operator is aten.mm and backends.cuda.matmul.allow_tf32) or (
            operator in (aten.convolution, aten.convolution_backward) and backends.cudnn.allow_tf32
        ):
            self.has_rounded = True
            args = tree_map_only(torch.Tensor, with_ten_bits, args)
        return func(*args, **kwargs or {})


def with_ten_bits(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


@pytest.mark.parametrize(
    ("func", "shapes"), [(torch.mm, [(4, 9), (9, 5)]), (conv1d, [(2, 3, 8), (4, 3, 3)])]
)
def test_float32_is_checked_as_float32(func, shapes):
    inputs = [leaf(*shape, seed=n, dtype=torch.float32) for n, shape in enumerate(shapes)]
    torch.set_float32_matmul_precision("high")
    with TensorCores() as cores:
        assert gradcheck(func, inputs)
        assert gradgradcheck(func, inputs)
        assert gradcheck(func, inputs, reference=func)
        wrong = failure_of(lambda x, w: func(scaled_gradient(x, 1.02), w), inputs)
        assert wrong.cause == "wrong_gradient"
        assert not cores.has_rounded
        func(*inputs)
        assert cores.has_rounded


CHOICES = [
    partial(torch._C._set_cudnn_allow_tf32, False),
    partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    partial(torch.set_float32_matmul_precision, "medium"),
    *(partial(set_level, level, value) for level in PARENTS + LEAVES for value in ("tf32", "ieee")),
]


def state():
    """The settings, and how they answer to a later change of a parent. That changes them."""
    seen = [old_flags(), levels()]
    for parent, value in itertools.product(PARENTS, ("tf32", "ieee", "none")):
        set_level(parent, value)
        seen += [old_flags(), levels()]
    return seen


def test_any_settings_are_switched_off_and_put_back():
    def choose(choices):
        reset()
        for choice in choices:
            choice()

    for choices in itertools.product(CHOICES, repeat=2):
        choose(choices)
        expected = state()
        choose(choices)
        with ExitStack() as cleanup:
            use_full_precision(cleanup)
            assert not {"tf32", "bf16"} & {*levels()}, choices
        assert state() == expected, choices


def test_frozen_flags_can_be_read_in_a_check_and_return_after_an_error(monkeypatch):
    def func(x):
        raise KeyError(old_flags())

    torch.set_float32_matmul_precision("medium")
    monkeypatch.setattr(backends.m if HAS_LEVELS else backends, "flags_frozen", lambda: True)
    with pytest.raises(KeyError, match="False, False, 'highest'"):
        gradcheck(func, leaf(3))
    assert old_flags() == [True, True, "medium"]


def test_without_cuda_nothing_is_written(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    before, seen = (old_flags(), levels()), []
    assert gradcheck(lambda x: seen.append((old_flags(), levels())) or x.sin(), leaf(3))
    assert all(each == before for each in seen)
