"""Telling an error of the function from one of the machine that it runs on."""

import re
import subprocess

import torch

_OF_THE_MACHINE: tuple[type[BaseException], ...] = (
    MemoryError,
    OSError,  # which includes TimeoutError
    SystemError,
    subprocess.TimeoutExpired,
    torch.cuda.OutOfMemoryError,  # torch.OutOfMemoryError, under the name that 2.4 has too
)
# Libraries have their own classes for these, which share no base.
_NAMES = re.compile(r"Time(d)?out|TimeLimit|Deadline|OutOfMemory|AcceleratorError|Cancel", re.I)
# Torch raises a plain RuntimeError from its CPU allocator and from most device runtimes.
_TEXTS = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc|timed out|device-side assert"
    r"|(CUDA|HIP|XPU|MPS|NCCL|cuDNN)( driver)? error|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_",
    re.I,
)


def is_interruption(error: BaseException) -> bool:
    """Whether an error says nothing about the arguments, so that it must end the check."""
    return (
        not isinstance(error, Exception)
        or isinstance(error, _OF_THE_MACHINE)
        or any(_NAMES.search(kind.__name__) for kind in type(error).__mro__)
        or (isinstance(error, RuntimeError) and bool(_TEXTS.search(str(error))))
    )
