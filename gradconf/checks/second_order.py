"""The backward pass is itself differentiable, and passes the checks that are on."""

from functools import partial

from gradconf.call import Call
from gradconf.checks import FIRST_ORDER_ONLY, load
from gradconf.function.gradient_binding import GradientBinding
from gradconf.function.unsupported import BACKWARD_GRAPH, asking_for


def run(call: Call) -> None:
    __tracebackhide__ = True
    _ = call.plain  # the first backward pass
    bind = partial(GradientBinding, grad_outputs=None, with_gaps=False)
    usable = call.usable - FIRST_ORDER_ONLY - {"nonzero_grad"}
    with (
        asking_for("a second derivative", BACKWARD_GRAPH),
        call.derived(call.request._replace(bind=bind), usable) as second,
    ):
        for check in call.settings.checks:
            if check in usable:
                load(check)(second)
