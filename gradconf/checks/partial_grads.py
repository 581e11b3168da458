"""Gradients stay right when only some inputs require one."""

from gradconf.call import Call
from gradconf.function.unsupported import unsupported


def run(call: Call) -> None:
    """Freeze each input, then all but each one: linear in their number."""
    __tracebackhide__ = True
    slots, paths = call.binding.variables, call.binding.paths
    for slot in slots if len(slots) > 1 else ():
        _freeze(call, [slot], f"{paths[slot]} needs no gradient")
    for slot in slots if len(slots) > 2 else ():
        _freeze(call, [s for s in slots if s != slot], f"only {paths[slot]} needs a gradient")


def _freeze(call: Call, frozen: list[int], what: str) -> None:
    __tracebackhide__ = True
    binding, plain = call.binding, call.plain
    try:
        run = call.variant({slot: binding.tensors[slot].detach() for slot in frozen})
    except Exception as error:
        raise unsupported(f"a call in which {what}", error) from error
    for slot, part in zip(binding.variables, call.subject.inputs.parts, strict=True):
        if slot in frozen:
            run.gradient[part.start : part.stop] = plain.gradient[part.start : part.stop]
    call.require_same_run(run, f"when {what}")
