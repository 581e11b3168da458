"""What the tests of several checks share."""

import pytest
import torch

from gradconf import gradcheck
from gradconf.config.fields import CHECKS
from tests.functions import failure_of, leaf

REAL_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
in_each_dtype = pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
STRICT = {"strict": True, "check_forward_ad": False, "check_batched_grad": False}


def rejected(check, func, inputs, **options):
    """The failure of a function that is right until `check` is turned on."""
    assert gradcheck(func, inputs, **{CHECKS[check]: False}, **options)
    error = failure_of(func, inputs, **{CHECKS[check]: True}, **options)
    assert error.check == check
    return error


def alone(check):
    """The options for one check of a backward, with no comparison beside it."""
    return {"check_backward_ad": False, CHECKS[check]: True}


def function(forward, backward, name="Op"):
    """A Function whose two methods are given as they are, with `ctx`."""
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members).apply


def positive(*shape, **options):
    return (leaf(*shape, **options).detach().abs() + 0.5).requires_grad_()
