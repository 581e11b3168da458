"""Torch may round the operands of float32 products to TF32 or bfloat16. A check forbids that.

Each setting exists twice: as an old flag, and in newer versions as a tree of `fp32_precision`
levels. Reading an old flag raises while the two disagree, and the function under test may read
it, so both are switched. The setters of `torch._C` work even where flags have been frozen.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

_Level = tuple[str, str]  # a backend, and a kind of operation

_ROOT = "generic", "all"
_HAS_LEVELS = hasattr(torch._C, "_get_fp32_precision_getter")


class _Flag(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    exact: object
    levels: tuple[_Level, ...]  # which writing the flag overwrites


_PRODUCTS = _Flag(
    torch.get_float32_matmul_precision,
    torch.set_float32_matmul_precision,
    "highest",
    (("cuda", "matmul"), ("mkldnn", "matmul")) if _HAS_LEVELS else (),
)
_CUDNN = _Flag(
    torch._C._get_cudnn_allow_tf32,
    torch._C._set_cudnn_allow_tf32,
    False,
    (("cuda", "conv"), ("cuda", "rnn")) if _HAS_LEVELS else (),
)


def use_full_precision(cleanup: ExitStack) -> None:
    """Make float32 mean float32 until `cleanup` closes."""
    _switch_off(_PRODUCTS, cleanup)
    if torch.cuda.is_initialized():  # this one is on by default, also where it has no effect
        _switch_off(_CUDNN, cleanup)


def _switch_off(flag: _Flag, cleanup: ExitStack) -> None:
    before = None
    with suppress(RuntimeError):  # only the levels were set, so only they need switching
        before = flag.read()
    if before == flag.exact:
        return
    if before is None and not any(_read(level) in ("tf32", "bf16") for level in flag.levels):
        return
    for level in flag.levels:
        cleanup.callback(_write, level, _own_value(level))
    if before is not None:
        cleanup.callback(flag.write, before)
        flag.write(flag.exact)
    for level in flag.levels:
        _write(level, "ieee")


def _own_value(level: _Level) -> str:
    """What was set at a level: "none" if it follows its parent, which reading it does not show."""
    value = _read(level)
    parent = _ROOT if level[1] == "all" else (level[0], "all")
    if level == _ROOT or value == "none" or value != _read(parent):
        return value
    kept, other = _own_value(parent), "tf32" if value == "ieee" else "ieee"
    _write(parent, other)
    follows = _read(level) != value
    _write(parent, kept)
    return "none" if follows else value


def _read(level: _Level) -> str:
    return torch._C._get_fp32_precision_getter(*level)


def _write(level: _Level, value: str) -> None:
    torch._C._set_fp32_precision_setter(*level, value)
