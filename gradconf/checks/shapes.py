"""The derivatives are right at smaller, awkward sizes that the test did not try."""

from functools import partial

from torch import Tensor

from gradconf.call import Call, Request
from gradconf.elsewhere import called, compare, is_bug, is_clear
from gradconf.failure import CheckFailed
from gradconf.function import tree
from gradconf.function.attempts import attempt
from gradconf.function.gradient_binding import GradientBinding
from gradconf.function.reach import held_by
from gradconf.function.referents import tensors_behind
from gradconf.function.shrinking import Cut, cuts, shrunk, with_lengths
from gradconf.function.stand_ins import dressed_as
from gradconf.trials import advising, raising

_ADVICE = (
    "The last batch of an epoch, or another model, brings such sizes. Add this one to the test."
)
_NAMED = 4  # tensors whose shapes a message lists


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" not in call.usable:
        return
    held = _held_tensors(call)
    for cut in cuts(call.binding.tensors[: call.binding.argument_count]):
        if request := _smaller(call, cut, held):
            when = _when(call, cut)
            with advising(f"This shows {when}.", _ADVICE), called(call, request) as other:
                if other:
                    _compare(call, other, when)


def _compare(call: Call, other: Call, when: str) -> None:
    __tracebackhide__ = True
    error = attempt(_backward, other) or attempt(compare, other)
    if is_bug(error) and is_clear(error, call, other):
        raise error
    if error and not isinstance(error, CheckFailed):
        raise raising(f"forward works, but its derivative raises {when}", error, _ADVICE)


def _when(call: Call, cut: Cut) -> str:
    binding = call.binding
    shapes = [
        f"{binding.paths[slot]} has the shape {cut.shape(each.values)}"
        for slot, each in binding.kept.items()
        if slot < binding.argument_count and cut.shape(each.values) != [*each.values.shape]
    ]
    return f"when {', '.join(shapes[:_NAMED])}{', ...' * (len(shapes) > _NAMED)}"


def _backward(call: Call) -> None:
    """A comparison with no entries would make no pass at all."""
    _ = call.plain


def _held_tensors(call: Call) -> list[Tensor]:
    """As the indices in `lambda x: kernel(x, indices)`, which no cut reaches."""
    func, given = call.request.func, set(map(id, call.binding.tensors))
    found = tensors_behind([func, *(each.thing for each in held_by(func, ()))])
    return [each for each in found if id(each) not in given]


def _smaller(call: Call, cut: Cut, held: list[Tensor]) -> Request | None:
    binding, request = call.binding, call.request
    given = binding.tensors[: binding.argument_count]
    tensors = shrunk(given, cut, held)
    if tensors is None:
        return None
    arguments = request.inputs, dict(request.kwargs)
    if cut.old > max(each.dim() for each in given):  # a smaller integer may name a dimension
        arguments = with_lengths(arguments, cut)
    dressed = (old if new is old else dressed_as(old, new) for old, new in zip(given, tensors))  # noqa: B905
    inputs, kwargs = tree.replace(arguments, dressed)
    if isinstance(binding, GradientBinding):  # the user's grad_outputs have the old shapes
        request = request._replace(bind=partial(request.bind, grad_outputs=None))
    return request._replace(inputs=inputs, kwargs=kwargs)
