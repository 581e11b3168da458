"""Forward mode agrees with finite differences."""

from gradconf.call import Call
from gradconf.function.unsupported import asking_for


def run(call: Call) -> None:
    __tracebackhide__ = True
    compare(call, call.argument_columns)
    if not call.subject.outputs.size:  # nothing was compared, yet later checks build on this mode
        with asking_for("forward-mode AD"):
            call.forward.push(call.draws.tensors(call.subject.inputs))


def compare(call: Call, columns: range) -> None:
    __tracebackhide__ = True
    with asking_for("forward-mode AD"):
        call.compare_jacobians(call.forward, columns)
