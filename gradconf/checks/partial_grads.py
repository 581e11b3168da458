"""Gradients stay right when only some inputs require one."""

from functools import partial

from gradconf.call import Call
from gradconf.function.unsupported import FROZEN, asking_for
from gradconf.groups import groups, is_few, listed, narrowing
from gradconf.trials import without_faint_changes


def run(call: Call) -> None:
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
