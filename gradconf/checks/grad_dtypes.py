"""Each gradient has the dtype of its input."""

from gradconf.call import Call
from gradconf.failure import failure


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" not in call.usable:
        return
    subject = call.subject
    gradients = subject.pull_back(subject.results, call.cotangent_copies())
    for part, gradient in zip(subject.inputs.parts, gradients, strict=True):
        if gradient is not None and gradient.dtype != part.dtype:
            raise failure(
                "wrong_gradient",
                f"{part.path} is {part.dtype}, but its gradient is {gradient.dtype}",
                input=part.path,
            )
