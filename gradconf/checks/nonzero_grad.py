"""The check could have failed: a gradient of zero would not have passed."""

from gradconf.call import Call
from gradconf.elsewhere import compare, is_bug, movable_slots, moved
from gradconf.failure import failure
from gradconf.function.arithmetic import HALVES
from gradconf.function.attempts import attempt
from gradconf.function.redraws import redraws
from gradconf.function.repeats import finite_size
from gradconf.function.space import is_float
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
    elif not (_is_clearly_steep(call) or call.derivatives.could_fail()):
        why = "every derivative is zero within the tolerance"
    else:
        return
    if has_gradient is None and _passes_on_a_redraw(call):
        return
    raise failure(
        "vacuous",
        f"nothing was tested: {why}",
        "A gradient of zero would pass. Choose inputs at which the outputs move, or,",
        'if none exist, use gradconf.disable("nonzero_grad").',
    )


def _is_clearly_steep(call: Call) -> bool:
    """Whether reverse mode, which has passed, has an entry far beyond the tolerance."""
    __tracebackhide__ = True
    settings, reverse, stop = call.settings, call.reverse, call.argument_columns.stop
    if "backward_ad" not in call.usable or call.subject.dtype in HALVES:
        return False
    if call.request.reference is not None:  # whose tolerance is another
        return False

    def is_steep(entry: float) -> bool:
        """The true entry may be smaller by the tolerance, and must then still exceed it."""
        return entry * (1 - settings.rtol) > 2 * settings.atol

    # The plain gradient costs nothing, but each of its elements sums the entries of many rows.
    least = finite_size(call.plain.gradient[:stop]) / float(reverse.weights.norm(1))
    return is_steep(least) or is_steep(finite_size(reverse.row(len(reverse.weights) // 2)[:stop]))


def _passes_on_a_redraw(call: Call) -> bool:
    """A test that draws its inputs may be vacuous by bad luck. Then test it on a better draw."""
    __tracebackhide__ = True
    arguments, binding = movable_slots(call), call.binding
    with advising(*_HIDDEN):
        if _try_redraws(call, arguments):
            return True
    floats = [slot for slot, kept in binding.kept.items() if is_float(kept.values)]
    if not any(binding.values(slot).numel() > 1 for slot in set(floats) - set(arguments)):
        return False
    # Weights and constants are drawn too. But a backward may rely on the form of one, such as that
    # of a mask, so a mismatch there proves nothing.
    return attempt(_try_redraws, call, floats) is True


def _try_redraws(call: Call, slots: list[int]) -> bool:
    __tracebackhide__ = True
    given = {slot: call.binding.values(slot) for slot in slots}
    for values in redraws(given) if given else ():
        with moved(call, values) as other:
            outcome = attempt(_is_tested, other) if other else False
            if is_bug(outcome):
                raise outcome
        if outcome is True:
            return True
    return False


def _is_tested(call: Call) -> bool:
    __tracebackhide__ = True
    subject = call.subject
    if not (subject.differentiable and subject.outputs.size and call.derivatives.could_fail()):
        return False
    compare(call)
    # Near a jump the outputs move, and yet a derivative of zero is right.
    if "backward_ad" in call.usable:
        return bool(call.plain.gradient.any())
    direction = call.draws.vector(subject.inputs.size)
    return "forward_ad" not in call.usable or bool(call.forward.product(direction).any())
