"""The check could have failed: a gradient of zero would not have passed."""

from gradconf.call import Call
from gradconf.elsewhere import compare, is_bug, movable_slots, moved
from gradconf.failure import failure
from gradconf.function.attempts import attempt
from gradconf.function.redraws import redraws
from gradconf.trials import advising

_HIDDEN = (
    "Every derivative is zero at the given inputs, which hides this.",
    "It shows at other values within their range.",
)


def run(call: Call) -> None:
    __tracebackhide__ = True
    subject, has_gradient = call.subject, call.binding.has_gradient
    if has_gradient:  # a second derivative may well be zero
        return
    if has_gradient is False or not subject.differentiable:
        why = "no output requires a gradient"
    elif not subject.inputs.size or not subject.outputs.size:
        why = "the inputs or the outputs have no elements"
    elif not (call.derivatives.could_fail() or _passes_on_a_redraw(call)):
        why = "every derivative is zero within the tolerance"
    else:
        return
    raise failure(
        "vacuous",
        f"nothing was tested: {why}",
        "A gradient of zero would pass. Choose inputs at which the outputs move, or,",
        'if none exist, use gradconf.disable("nonzero_grad").',
    )


def _passes_on_a_redraw(call: Call) -> bool:
    """A test that draws its inputs may be vacuous by bad luck. Then test it on a better draw."""
    __tracebackhide__ = True
    given = {slot: call.binding.values(slot) for slot in movable_slots(call)}
    for values in redraws(given) if given else ():
        with advising(*_HIDDEN), moved(call, values) as other:
            outcome = attempt(_is_tested, other) if other else False
            if is_bug(outcome):
                raise outcome
        if outcome is True:
            return True
    return False


def _is_tested(call: Call) -> bool:
    __tracebackhide__ = True
    if not call.derivatives.could_fail():
        return False
    compare(call)
    # Near a jump the outputs move, and yet a derivative of zero is right.
    if "backward_ad" in call.usable:
        return bool(call.plain.gradient.any())
    direction = call.draws.vector(call.subject.inputs.size)
    return "forward_ad" not in call.usable or bool(call.forward.product(direction).any())
