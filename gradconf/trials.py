"""What the checks that imitate training have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.failure import WRONG, CheckFailed, failure
from gradconf.function.repeats import finite_size
from gradconf.function.unsupported import summary
from gradconf.jacobian.tolerance import FAINT


def has_backward(call: Call) -> bool:
    """For a check that runs before `backward_ad`, and leaves a missing backward to it."""
    __tracebackhide__ = True
    try:
        _ = call.plain
    except CheckFailed as error:
        if error.cause != "unsupported" or not call.settings.check_backward_ad:
            raise
        return False
    return True


@contextmanager
def advising(*lines: str) -> Iterator[None]:
    """End the message of a wrong number with what it means, and with the fix."""
    __tracebackhide__ = True
    try:
        yield
    except CheckFailed as error:
        if error.cause in WRONG:
            error.text = "\n  ".join((error.text, *lines))
        raise


def without_faint_changes(actual: Tensor, plain: Tensor) -> Tensor:
    """An adaptive solver in backward takes other steps, which shows in what should be zero."""
    if torch.equal(actual, plain):
        return actual
    return torch.where((actual - plain).abs() <= FAINT * finite_size(plain), plain, actual)


def raising(headline: str, error: Exception, *advice: str) -> CheckFailed:
    """The failure of a function that raises in a trial, though it works in the plain run."""
    fault = failure("unsupported", headline, summary(error), *advice)
    fault.__cause__ = error
    return fault
