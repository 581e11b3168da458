"""Forward under autocast and backward outside it agree with a run in single precision."""

from collections.abc import Iterator
from contextlib import nullcontext
from math import inf, sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.call import Call, Run
from gradconf.failure import CheckFailed, failure
from gradconf.function.arithmetic import HALVES
from gradconf.function.attempts import attempt
from gradconf.function.binding import Binding
from gradconf.function.narrowed import Narrowing, narrowed
from gradconf.function.repeats import distances
from gradconf.function.space import Part
from gradconf.trials import raising

# A tensor's root-mean-square error may be this many roundings of its own root mean square. That is
# 6% in bfloat16, where a chain of a few products is off by one or two roundings.
_ROUNDINGS = 8
# A function that is badly conditioned, or a kink that rounding crosses, gives more. So a larger
# error must recur at each of these nearby points, and be well above what the move itself causes.
_NEARBY, _MARGIN = 6, 4
_ADVICE = (
    "Under autocast, forward may get and give half precision, while backward runs outside it.",
    "Decorate them with torch.amp.custom_fwd and custom_bwd, or cast what backward combines.",
)


class _Trial(NamedTuple):
    call: Call
    narrows_all: bool  # also the tensors that are no arguments

    def run(self, shifts: dict[int, Tensor], half: torch.dtype | None = None) -> Run:
        """`shifts` are relative moves of the variables. `half` turns autocast on."""
        __tracebackhide__ = True
        subject, binding = self.call.subject, self.call.binding
        leaves = {}
        for slot, tensor in enumerate(binding.tensors):
            values = tensor.detach()
            values = (values + values * shifts[slot]) if slot in shifts else values
            leaves[slot] = narrowed(values).requires_grad_(tensor.requires_grad)
        tensors = subject.with_leaves(leaves)
        with (
            Narrowing() if self.narrows_all else nullcontext(),
            torch.autocast(_device(self.call), half) if half else nullcontext(),
        ):
            result = binding.call(tensors)
        results = subject.pick(result)
        value = subject.outputs.flatten(results)
        pairs = zip(self.call.cotangents(), results, strict=True)
        gradient = subject.gradient_at(tensors, results, [g.to(r.dtype) for g, r in pairs])
        return Run(value, gradient, binding.random.has_drawn())


def run(call: Call) -> None:
    __tracebackhide__ = True
    if not torch.amp.is_autocast_available(device := _device(call)):
        raise failure("unsupported", f"the device {device} does not support autocast")
    _ = call.plain

    def bind(*arguments: Any, **options: Any) -> Binding:
        """Parameters are narrowed like arguments, before a custom Function can save them."""
        return call.request.bind(*arguments, **options | {"parameters": True})

    with call.derived(call.request._replace(bind=bind)) as with_parameters:
        _run(with_parameters)


def _run(call: Call) -> None:
    __tracebackhide__ = True
    trial = _Trial(call, narrows_all=False)
    if isinstance(single := attempt(trial.run, {}), Exception):
        error, trial = single, _Trial(call, narrows_all=True)
        if isinstance(single := attempt(trial.run, {}), Exception):
            advice = "Autocast leaves float64 alone. Give this check float32 inputs and weights."
            raise raising("the function does not run in float32", error, advice)
    for half in _half_dtypes(call):
        mixed = attempt(trial.run, {}, half)
        if isinstance(mixed, Exception):
            raise raising(f"forward or backward raises under autocast to {half}", mixed, *_ADVICE)
        if fault := _compare(trial, half, single, mixed):
            raise fault


def _device(call: Call) -> str:
    return call.subject.leaves[0].device.type


def _half_dtypes(call: Call) -> list[torch.dtype]:
    """That of the inputs, if they have one. Otherwise the device's default, and bfloat16."""
    if call.subject.dtype in HALVES:
        return [call.subject.dtype]
    device = _device(call)
    has_bfloat16 = getattr(getattr(torch, device, None), "is_bf16_supported", bool)()
    return [*dict.fromkeys([torch.get_autocast_dtype(device), *[torch.bfloat16] * has_bfloat16])]


def _compare(trial: _Trial, half: torch.dtype, single: Run, mixed: Run) -> CheckFailed | None:
    subject, eps = trial.call.subject, torch.finfo(half).eps
    errors = _sizes(trial.call, single, mixed)
    sizes = _sizes(trial.call, single)
    count = len(subject.outputs.parts)
    # A tensor that cancels to zero keeps the rounding of terms as large as the other tensors.
    floors = [max(sizes[:count], default=0)] * count + [max(sizes[count:])] * len(sizes[count:])
    allowed = [eps * (_ROUNDINGS * size + floor) for size, floor in zip(sizes, floors, strict=True)]
    if all(error <= most for error, most in zip(errors, allowed, strict=True)):
        return None
    least, moves = errors, [0.0] * len(errors)
    for shifts in _shifts(trial.call, eps):
        near, near_mixed = attempt(trial.run, shifts), attempt(trial.run, shifts, half)
        if isinstance(near, Run) and isinstance(near_mixed, Run):
            least = [*map(min, least, _sizes(trial.call, near, near_mixed))]
            moves = [*map(max, moves, _sizes(trial.call, single, near))]
    # Terms that cancel exactly show in no move, but they do in the rounding of single precision.
    own_eps = max(torch.finfo(each).eps for each in (subject.dtype, torch.float32))
    for shifts in _shifts(trial.call, own_eps):
        if isinstance(near := attempt(trial.run, shifts), Run):
            scaled = (size * eps / own_eps for size in _sizes(trial.call, single, near))
            moves = [*map(max, moves, scaled)]
    parts: list[Part] = [*subject.outputs.parts, *subject.inputs.parts]
    for n, part in enumerate(parts):
        is_output, most = n < count, allowed[n] + _MARGIN * moves[n]
        if least[n] > most:
            if is_output and mixed.is_random:
                return None  # another dtype deals out random numbers in another way
            return failure(
                "wrong_output" if is_output else "wrong_gradient",
                f"{'' if is_output else 'the gradient of '}{part.path} changes under autocast to "
                f"{half}",
                f"root mean square {sizes[n]:.3g}, of the change {errors[n]:.3g}, "
                f"allowed {most:.1e}",
                *_ADVICE,
                **{"output" if is_output else "input": part.path},
            )
    return None


def _shifts(call: Call, eps: float) -> Iterator[dict[int, Tensor]]:
    """Relative moves of about `eps` for each element."""
    binding = call.binding
    for _ in range(_NEARBY):
        pieces = call.subject.inputs.split(call.draws.vector(call.subject.inputs.size) * eps)
        yield {s: t for s, t in zip(binding.variables, pieces, strict=True) if s in binding.kept}


def _sizes(call: Call, run: Run, other: Run | None = None) -> list[float]:
    """The root mean square of each output and then each gradient, or of its change in `other`."""
    sizes = []
    for side, space in enumerate((call.subject.outputs, call.subject.inputs)):
        own: Tensor = (run.value, run.gradient)[side]
        vector = distances(own, (other.value, other.gradient)[side]) if other else own
        vector = vector.where(own.isfinite(), 0).nan_to_num(inf, inf)
        sizes += [float(space.of(p, vector).norm()) / sqrt(p.size or 1) for p in space.parts]
    return sizes
