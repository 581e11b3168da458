"""The gradient scales with `grad_output`, as loss scaling and averaging need."""

import torch
from torch import Tensor

from gradconf.call import Call
from gradconf.function.repeats import finite_size
from gradconf.trials import advising, without_faint_changes

# Powers of two change no digit of a linear backward, so a right one repeats itself exactly.
_LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4)  # from GradScaler's first, backing off as it does
_AVERAGED = 2.0**-14  # a mean over 16,384 tokens, and the least normal number of float16
# A backward may use float16 inside, where a small gradient is rounded to steps of 2**-24. This
# allows for 16 such steps, which are 1.6% of an averaged `grad_output`.
_UNDERFLOW = 16 * 2.0**-24


def run(call: Call) -> None:
    __tracebackhide__ = True
    plain = call.plain.gradient
    for scale in _LOSS_SCALES:
        actual = call.reverse.pull(call.reverse.weights * scale).div_(scale)
        # An overflow is as it should be: it makes a scaler skip the step, and lower the scale.
        if torch.equal(actual, plain) or not (plain.isfinite() & ~actual.isfinite()).any():
            _compare(call, actual, scale)
            break
    if torch.finfo(call.subject.dtype).tiny < _AVERAGED:
        actual = call.reverse.pull(call.reverse.weights * _AVERAGED).div_(_AVERAGED)
        _compare(call, actual, _AVERAGED)


def _compare(call: Call, actual: Tensor, scale: float) -> None:
    __tracebackhide__ = True
    plain = call.plain.gradient
    if torch.equal(actual, plain):
        return
    is_underflow = (actual - plain).abs() <= _UNDERFLOW / min(scale, 1) * max(1, finite_size(plain))
    if scale > 1:  # it is the plain run that underflows, and rounding at most doubles a number
        is_underflow &= 2 * actual.abs() >= plain.abs()
    actual = without_faint_changes(torch.where(is_underflow, plain, actual), plain)
    with advising(
        "Loss scaling, accumulation and the batch size all scale grad_output, and so would change",
        "what is learned. Keep clipping, thresholds and absolute tolerances out of backward:",
        "clip the parameters' gradients after unscaling.",
    ):
        when = f"when grad_output is multiplied by {scale:g} and the result divided by it"
        call.require_same_gradient(actual, plain, when)
