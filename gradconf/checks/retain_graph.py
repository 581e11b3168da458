"""A second backward pass through one graph repeats the first."""

from gradconf.call import Call


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" in call.usable:
        _ = call.plain  # whose pass is repeated
        if call.reverse.second_pass_fault:
            raise call.reverse.second_pass_fault
