"""The derivatives are right at smaller, awkward sizes that the test did not try."""

from functools import partial

from gradconf.call import Call, Request
from gradconf.elsewhere import called, compare, is_bug
from gradconf.failure import CheckFailed
from gradconf.function import tree
from gradconf.function.attempts import attempt
from gradconf.function.gradient_binding import GradientBinding
from gradconf.function.shrinking import Cut, cuts, shrunk, with_lengths
from gradconf.function.stand_ins import dressed_as
from gradconf.trials import raising

_ADVICE = (
    "The last batch of an epoch, or another model, brings such sizes. Add this one to the test."
)
_NAMED = 4  # tensors whose shapes a message lists


def run(call: Call) -> None:
    __tracebackhide__ = True
    if "backward_ad" not in call.usable:
        return
    binding = call.binding
    given = binding.tensors[: binding.argument_count]
    for cut in cuts(given):
        request = _smaller(call, cut)
        if request is None:
            continue
        with called(call, request) as other:
            error = other and (attempt(_backward, other) or attempt(compare, other))
        shapes = [
            f"{path} has the shape {cut.shape(tensor)}"
            for path, tensor in zip(binding.paths, given, strict=False)
            if not tensor.is_nested and cut.old in tensor.shape
        ]
        when = f"when {', '.join(shapes[:_NAMED])}{', ...' * (len(shapes) > _NAMED)}"
        if isinstance(error, CheckFailed):
            if is_bug(error):
                error.text += f"\n  This shows {when}.\n  {_ADVICE}"
                raise error
        elif isinstance(error, Exception):
            raise raising(f"forward works, but its derivative raises {when}", error, _ADVICE)


def _backward(call: Call) -> None:
    """A comparison with no entries would make no pass at all."""
    _ = call.plain


def _smaller(call: Call, cut: Cut) -> Request | None:
    binding, request = call.binding, call.request
    given = binding.tensors[: binding.argument_count]
    tensors = shrunk(given, cut)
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
