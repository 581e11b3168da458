"""The check could have failed: a gradient of zero would not have passed."""

from gradconf.call import Call
from gradconf.failure import failure


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject, has_gradient = call.subject, call.binding.has_gradient
    if has_gradient:  # a second derivative may well be zero
        return
    if has_gradient is False or not subject.differentiable:
        why = "no output requires a gradient"
    elif not subject.inputs.size or not subject.outputs.size:
        why = "the inputs or the outputs have no elements"
    elif not call.derivatives.could_fail():
        why = "every derivative is zero within the tolerance"
    else:
        return
    raise failure(
        "vacuous",
        f"nothing was tested: {why}",
        "A gradient of zero would pass. Choose inputs at which the outputs move, or,",
        'if none exist, use gradconf.disable("nonzero_grad").',
    )
