"""Gradients stay right when only some inputs require one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradconf.call import Call
from gradconf.failure import CheckFailed, failure
from gradconf.function.attempts import attempt, overriding
from gradconf.function.unsupported import FROZEN, asking_for
from gradconf.groups import groups, is_few, listed, narrowing
from gradconf.oracles.casts import uncompiled
from gradconf.trials import without_faint_changes


def run(call: Call) -> None:
    __tracebackhide__ = True
    try:
        _freeze_in_turn(call)
    except CheckFailed as error:
        if error.cause != "wrong_output" or attempt(_takes_gradients, call) is not True:
            raise
        raise failure(
            "unsupported",
            "the function takes gradients itself, so its output depends on which inputs need one",
            error.text.partition("\n")[0],
        ) from None


class _Listener(TorchFunctionMode):
    has_heard = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_heard |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **kwargs or {})


def _takes_gradients(call: Call) -> bool:
    func, listener = call.binding.func, _Listener()

    def overheard(*args: Any, **kwargs: Any) -> Any:
        with uncompiled(), listener:
            return func(*args, **kwargs)

    with overriding(call.binding, "func", overheard):
        call.binding.call(call.binding.tensors)
    return listener.has_heard


def _freeze_in_turn(call: Call) -> None:
    """Freeze each input, then all but each one. Of many, freeze groups."""
    __tracebackhide__ = True
    slots = call.binding.variables
    if len(slots) < 2:
        return
    for frozen in groups(slots):
        narrowing(partial(_freeze, call), frozen)
    alone = slots if is_few(slots) else (slots[0], slots[-1])
    for slot in alone if len(slots) > 2 else ():
        what = f"only {call.binding.paths[slot]} needs a gradient"
        _freeze(call, [each for each in slots if each != slot], what)


def _freeze(call: Call, frozen: list[int], what: str = "") -> None:
    __tracebackhide__ = True
    binding, plain = call.binding, call.plain
    what = what or f"{listed([binding.paths[slot] for slot in frozen])} needs no gradient"
    substitutes = {slot: binding.tensors[slot].detach() for slot in frozen}
    with asking_for(f"a call in which {what}", FROZEN):
        run = call.variant(substitutes, f"when {what}")
    for slot, part in zip(binding.variables, call.subject.inputs.parts, strict=True):
        if slot in substitutes:
            run.gradient[part.start : part.stop] = plain.gradient[part.start : part.stop]
    run = run._replace(gradient=without_faint_changes(run.gradient, plain.gradient))
    call.require_same_run(run, f"when {what}")
