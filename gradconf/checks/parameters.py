"""A module's parameters get the right gradients, in each mode that is on."""

from gradconf.call import Call
from gradconf.checks import forward_ad


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" in call.usable:
        call.compare_jacobians(call.reverse, call.parameter_columns)
    if "forward_ad" in call.usable:
        forward_ad.compare(call, call.parameter_columns)
