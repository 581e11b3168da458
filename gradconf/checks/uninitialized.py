"""No output or gradient depends on memory that was allocated and never written."""

from gradconf.call import Call
from gradconf.failure import failure
from gradconf.function.unwritten import ADVICE, find_unwritten
from gradconf.trials import has_backward, raising

_MEANING = "torch.empty often gives zeros in a test, and old activations or NaN in training."


def run(call: Call) -> None:
    __tracebackhide__ = True
    if not has_backward(call):
        return
    usual = call.plain.value, call.plain.gradient
    found = find_unwritten(call.subject, call.reverse.weights, usual)
    if isinstance(found, Exception):
        headline = "the function raises when new memory holds NaN or the largest integer"
        raise raising(headline, found, _MEANING, ADVICE)
    if found is not None:
        side = "input" if found.is_gradient else "output"
        raise failure(
            "wrong_gradient" if found.is_gradient else "wrong_output",
            str(found),
            _MEANING,
            ADVICE,
            **{side: found.path, f"{side}_index": found.element},
        )
