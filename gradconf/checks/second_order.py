"""The backward pass is itself differentiable, and passes the checks that are on."""

from contextlib import ExitStack
from functools import partial

from gradconf.call import Call
from gradconf.checks import FIRST_ORDER_ONLY, load
from gradconf.function.gradient_binding import GradientBinding


def run(call: Call) -> None:
    __tracebackhide__ = True
    request = call.request._replace(
        bind=partial(GradientBinding, grad_outputs=None, with_gaps=False)
    )
    usable = call.usable - FIRST_ORDER_ONLY - {"nonzero_grad"}
    with ExitStack() as cleanup:
        cleanup.callback(call.subject.forget_results)
        call.binding.ambient.reset()
        second = Call(request, call.settings, usable, cleanup)
        for check in call.settings.checks:
            if check in usable:
                load(check)(second)
