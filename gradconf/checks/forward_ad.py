"""Forward mode agrees with finite differences."""

from gradconf.call import Call
from gradconf.function.unsupported import is_refusal, unsupported


def run(call: Call) -> None:
    __tracebackhide__ = True
    compare(call, call.argument_columns)


def compare(call: Call, columns: range) -> None:
    __tracebackhide__ = True
    try:
        call.compare_jacobians(call.forward, columns)
    except RuntimeError as error:
        if is_refusal(error) or (call.binding.sparse and type(error) is RuntimeError):
            raise unsupported("forward-mode AD", error) from error
        raise
