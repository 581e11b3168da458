"""What backward needs is saved so that checkpointing, freeing and the version check work."""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from traceback import clear_frames

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gradconf.call import Call, Run
from gradconf.failure import failure
from gradconf.function.attempts import attempt
from gradconf.function.backward import is_checkpoint
from gradconf.function.binding import copies_of
from gradconf.function.cycles import held_outputs, leak
from gradconf.function.effort import RunawayError
from gradconf.function.layouts import copy_with_strides, overlaps_itself
from gradconf.function.space import is_float, is_strided
from gradconf.function.state import same_values
from gradconf.function.unwritten import filling
from gradconf.groups import groups, listed, narrowing
from gradconf.trials import advising, raising

_NO_HOOKS = "saved tensor hooks"  # in torch.func's refusal, which is no fault of the function
_LAST = 2  # rrelu saves its noise and then its input, both before it runs
# A checkpoint runs forward again for each gradient that is taken, and a solver takes hundreds.
_MOST_RUNS = 16


def run(call: Call) -> None:
    __tracebackhide__ = True
    _ = call.plain
    if not call.subject.differentiable or attempt(_seems_sound, call) is True:
        return
    _require_no_leak(call)
    _under_a_checkpoint(call)
    if any(map(is_checkpoint, call.binding.functions)):
        return  # it reads whatever its function holds a second time, as it is meant to
    for group in groups(_editable(call)):
        narrowing(lambda slots: _after_an_edit(call, slots, []), group)
    for group in groups(range(len(call.subject.outputs.parts))):
        narrowing(partial(_after_an_edit, call, []), group)


class _Saved:
    """A saved tensor that stays usable where the version check would have refused it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # which shares the version counter
        self.copy = self.tensor.clone()
        self.version = tensor._version
        self.reads = 0

    def read(self) -> Tensor:
        self.reads += 1
        return self.tensor if self.tensor._version == self.version else self.copy


def _seems_sound(call: Call) -> bool:
    """One run that shows a sign of each fault, so that only a suspect pays for the real trials.

    Those take a run for each tensor, and the first checkpoint imports torch's compiler.
    """
    subject, slots = call.subject, _editable(call)
    saved: list[_Saved] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor))
        return saved[-1]

    tensors = _with_copies(call, slots)
    with filling(), torch.autograd.graph.saved_tensors_hooks(pack, _Saved.read):
        results = subject.run(tensors)
    if call.binding.functions and any(held_outputs(results)):
        return False
    # What is filled in only after it was saved is missed by a recomputation that stops there.
    if any(is_strided(e.copy) and not same_values(e.tensor, e.copy) for e in saved[-_LAST:]):
        return False
    gradient = _gradient_after_edits(call, tensors, results, slots, range(len(results)))
    plain = call.plain.gradient
    return all(each.reads < 2 for each in saved) and same_values(gradient, plain)


def _require_no_leak(call: Call) -> None:
    __tracebackhide__ = True
    if found := leak(call.subject):
        function, name = found
        raise failure(
            "unsupported",
            f"{function} keeps its own output in ctx.{name}, so its graph is not freed",
            "The output holds ctx, and ctx the output: memory grows with every training step.",
            "Pass the output to ctx.save_for_backward.",
            operator=function,
        )


def _under_a_checkpoint(call: Call) -> None:
    __tracebackhide__ = True
    subject, tensors, when = call.subject, call.binding.tensors, "inside a checkpoint"
    advice = (
        "torch.utils.checkpoint runs forward again, and hands out each saved tensor once. Read",
        "ctx.saved_tensors once, and save only tensors that are complete.",
    )

    runs = 0
    was_reentered = False

    def counted(given: list[Tensor]) -> list[Tensor]:
        nonlocal runs
        if (runs := runs + 1) > _MOST_RUNS:
            raise RunawayError
        return subject.run(given)

    def run_by(caller: Callable[..., list[Tensor]]) -> Run:
        nonlocal runs, was_reentered
        # Torch 2.4 drops the hooks of a leaf that a custom Function saves inside a checkpoint.
        hooked = [slot for slot in _editable(call) if tensors[slot]._backward_hooks]
        given = subject.substituting({slot: copies_of([tensors[slot]])[0] for slot in hooked})
        runs = 0
        results = caller(lambda *_: counted(given), *given)
        was_reentered = runs > 1
        value = subject.outputs.flatten(results)
        return Run(value, subject.gradient_at(tensors, results, call.cotangents()))

    # Unfilled, the memory of an incomplete tensor may well hold an earlier run's right values.
    with filling():
        usual = attempt(run_by, operator.call)
    is_unmoved = isinstance(usual, Run) and same_values(usual.gradient, call.plain.gradient)
    with filling() if is_unmoved else nullcontext():
        outcome = attempt(run_by, partial(checkpoint, use_reentrant=False))
    if not isinstance(outcome, Exception):
        # A forward that takes gradients is run again in its own midst, which may upset its state.
        if not was_reentered:
            with advising(*advice):
                call.require_same_run(outcome, when)
        return
    clear_frames(outcome.__traceback__)  # in torch 2.4 they keep the checkpoint's hooks active
    if runs <= _MOST_RUNS and _NO_HOOKS not in str(outcome):
        raise raising(f"the function raises {when}", outcome, *advice)


def _after_an_edit(call: Call, slots: list[int], outputs: list[int]) -> None:
    """Backward may raise, as the version check makes it, but it must not give other numbers."""
    __tracebackhide__ = True
    subject = call.subject

    def gradient(edited_slots: list[int], edited_outputs: list[int]) -> Tensor:
        tensors = _with_copies(call, slots)
        # Hooks, such as a checkpoint's, turn the version check off on purpose: this then raises.
        with torch.autograd.graph.disable_saved_tensors_hooks(_NO_HOOKS):
            results = subject.run(tensors)
        return _gradient_after_edits(call, tensors, results, edited_slots, edited_outputs)

    actual = attempt(gradient, slots, outputs)
    expected = actual if isinstance(actual, Exception) else attempt(gradient, [], [])
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return
    paths = [call.binding.paths[slot] for slot in slots]
    paths += [subject.outputs.parts[output].path for output in outputs]
    with advising(
        "Autograd raises for such an edit only if the tensor itself went to ctx.save_for_backward.",
        "Pass it there, and not its .data, a NumPy view, or an attribute of ctx. Otherwise a later",
        "`+=` or an in-place activation spoils the gradient silently.",
    ):
        when = f"when {listed(paths)} is edited in place after forward"
        call.require_same_gradient(actual, expected, when)


def _editable(call: Call) -> list[int]:
    """Parameters are not, since an optimizer changes them only after backward."""
    binding = call.binding
    kept = ((slot, each.values) for slot, each in binding.kept.items())
    return [s for s, t in kept if s < binding.argument_count and t.numel() and not t.is_quantized]


def _with_copies(call: Call, slots: list[int]) -> list[Tensor]:
    tensors = call.binding.tensors
    copies: Mapping[int, Tensor] = {
        slot: copy_with_strides(tensors[slot].detach()).requires_grad_(tensors[slot].requires_grad)
        for slot in slots
    }
    return call.subject.with_leaves(copies)


def _gradient_after_edits(
    call: Call,
    tensors: list[Tensor],
    results: list[Tensor],
    slots: list[int],
    outputs: Iterable[int],
) -> Tensor:
    with ExitStack() as undo:
        for result in (results[output] for output in outputs):
            # A leaf or a view may be a tensor of the user's, and any output may share its memory.
            if result.grad_fn and not result._is_view() and not overlaps_itself(result):
                undo.callback(result.data.copy_, result.data.clone())
                _edit(result)
        for slot in slots:
            _edit(tensors[slot])
        return call.subject.gradient_at(tensors, results, call.cotangents())


def _edit(tensor: Tensor) -> None:
    """Integers stay in range, since they may be indices."""
    if is_float(tensor) or tensor.dtype is torch.bool:
        tensor.detach().zero_()
    else:
        tensor.fill_(int(tensor.long().min()))  # wide unsigned types have no `min`
