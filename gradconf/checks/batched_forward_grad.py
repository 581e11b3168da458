"""Forward mode over a batch of tangents equals one pass for each."""

import warnings
from math import inf

import torch

from gradconf.call import Call
from gradconf.failure import GradcheckError, failure
from gradconf.function.unsupported import BATCHING, asking_for
from gradconf.function.upstream import as_plain_call, torch_gradcheck

_COARSE_STEP = 1e-3  # one that single precision can take; its result is not used


def run(call: Call) -> None:
    __tracebackhide__ = True
    if not call.argument_columns:
        return
    warnings.filterwarnings("ignore", "Input #.* is not a double precision")
    is_double = call.subject.dtype in (torch.float64, torch.complex128)
    try:
        # Torch offers this check only together with a comparison, which the tolerance disarms.
        torch_gradcheck(
            *as_plain_call(call.subject, call.argument_columns),
            atol=inf,
            eps=call.settings.eps if is_double else _COARSE_STEP,
            fast_mode=True,
            check_forward_ad=True,
            check_backward_ad=False,
            check_undefined_grad=False,
            check_batched_forward_grad=True,
        )
    except GradcheckError as error:
        if error.__cause__ is not None:
            with asking_for("batched tangents (vmap)", BATCHING):
                raise error.__cause__ from None
        raise failure("wrong_gradient", "a tangent changes when the tangents are batched") from None
