"""A second backward pass through one graph repeats the first."""

from gradconf.call import Call


def run(call: Call) -> None:
    __tracebackhide__ = True
    if not call.settings.check_backward_ad:
        call.reverse.require_repeatable()
    elif "backward_ad" in call.usable:
        _ = call.reverse.opening  # which is repeated
    else:
        return
    if call.reverse.second_pass_fault:
        raise call.reverse.second_pass_fault
