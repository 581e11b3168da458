"""Comparing derivatives with the oracle at inputs that the user did not choose."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradconf.call import Call, Request
from gradconf.config.fields import Layer, Settings, resolve
from gradconf.failure import WRONG, CheckFailed
from gradconf.function.attempts import attempt
from gradconf.function.binding import Binding
from gradconf.function.effort import limiting
from gradconf.function.repeats import finite_size, rounding_share
from gradconf.function.smoothness import is_smooth

_MOST_PASSES = 2**11  # of a full Jacobian: probes find a gross fault without one


def movable_slots(call: Call) -> list[int]:
    """The differentiable arguments that are strided and have elements."""
    binding = call.binding
    arguments = (slot for slot in binding.variables if slot < binding.argument_count)
    return [slot for slot in arguments if slot in binding.kept and binding.values(slot).numel()]


def with_short_sweeps(settings: Settings, source: str) -> Settings:
    """For a comparison that only looks for a bug, so that no other outcome is worth a long wait."""
    limits = {"max_passes": min(_MOST_PASSES, settings.max_passes), "use_probes": True}
    return resolve((*settings.layers, Layer(limits, source)))


@contextmanager
def reined_in(call: Call, request: Request) -> Iterator[Request]:
    """`request`, with forward passes that cannot run away once the values have been changed."""
    __tracebackhide__ = True

    def bind(*args: Any, **kwargs: Any) -> Binding:
        binding = request.bind(*args, **kwargs)
        binding.func = limit(binding.func)
        return binding

    with limiting(call.binding) as limit:
        yield request._replace(bind=bind)


@contextmanager
def called(call: Call, request: Request) -> Iterator[Call | None]:
    """Another call, or `None` if forward refuses it or gives a value that is not finite."""
    __tracebackhide__ = True
    try:
        with ExitStack() as cleanup:
            other = attempt(cleanup.enter_context, call.derived(request))
            is_defined = isinstance(other, Call) and other.subject.value.isfinite().all()
            yield other if is_defined and isinstance(other, Call) else None
    except CheckFailed as error:
        # As that call ends, the search for a culprit may find that a convention explains it all.
        if error.cause not in ("by_design", "kink", "precision"):
            raise


@contextmanager
def moved(call: Call, values: Mapping[int, Tensor]) -> Iterator[Call | None]:
    """The call with other values in its own tensors, which a closure may hold as well."""
    with ExitStack() as cleanup:
        request = cleanup.enter_context(reined_in(call, call.request))
        for slot, each in values.items():
            kept = call.binding.kept[slot]
            cleanup.callback(kept.put_back)
            kept.memory.copy_(each)
        yield cleanup.enter_context(called(call, request))


def compare(call: Call) -> None:
    """Require the right derivatives of all variables, in each mode that has passed so far."""
    __tracebackhide__ = True
    columns = range(call.subject.inputs.size)
    if "backward_ad" in call.usable:
        call.compare_jacobians(call.reverse, columns)
    if "forward_ad" in call.usable:
        call.compare_jacobians(call.forward, columns)


def is_bug(outcome: object) -> TypeGuard[CheckFailed]:
    """At such inputs a kink, noise or a convention is no fault of the function or of its test."""
    return isinstance(outcome, CheckFailed) and outcome.cause in WRONG


def is_clear(error: CheckFailed, call: Call, other: Call) -> bool:
    """Whether a wrong entry counts at a degenerate point: it is no rounding, and at no kink.

    The gradient may vanish or explode there, so rounding goes by the larger of the two.
    """
    if error.analytical is not None and error.numerical is not None:
        if abs(error.numerical) > torch.finfo(other.subject.dtype).max:
            return False  # no gradient in this dtype could be right
        size = max(finite_size(each.plain.gradient) for each in (call, other))
        if abs(error.analytical - error.numerical) <= rounding_share(other.subject.dtype) * size:
            return False
    return is_smooth(other.subject)
