"""The parameters of the modules that run get the right gradients, in each mode that is on."""

from contextlib import ExitStack
from math import frexp

from torch import Tensor

from gradconf.call import Call
from gradconf.checks import forward_ad
from gradconf.elsewhere import is_bug, reined_in, with_short_sweeps
from gradconf.function.attempts import overriding
from gradconf.function.interruptions import is_interruption
from gradconf.function.state import Kept
from gradconf.function.unsupported import asking_for
from gradconf.groups import listed

# Draws have magnitudes from 0.5 to 1, so elements move by 10 to 20%: a hundred times the default
# rtol, so that a hidden factor shows, and yet close to the values that the user chose.
_JITTER = 0.2


def run(call: Call) -> None:
    __tracebackhide__ = True
    _compare(call, call.parameter_columns)
    binding = call.binding
    slots = [
        s for s in binding.parameter_slots if s in binding.kept and _is_flat(binding.values(s))
    ]
    if not slots:
        return
    # A reference that lacks a parameter would stay at its old values.
    reference = call.derivatives.reference
    follows = reference is not None and reference.has_parameters
    request = call.request if follows else call.request._replace(reference=None)
    partners = reference.partners if reference and follows else {}
    with ExitStack() as cleanup:
        request = cleanup.enter_context(reined_in(call, request))
        settings = with_short_sweeps(call.settings, "the jitter of parameters")
        cleanup.enter_context(overriding(call, "settings", settings))
        for slot in slots:
            copies = [Kept(partners[slot].tensor)] if slot in partners else []
            for kept in (binding.kept[slot], *copies):
                cleanup.callback(kept.put_back)
            _jitter(call, binding.kept[slot])
            for kept in copies:
                kept.memory.copy_(binding.kept[slot].memory)
        try:
            with call.derived(request) as jittered:
                _compare(jittered, range(jittered.subject.inputs.size))
        except Exception as error:  # the user did not choose this point, so only a bug counts
            if is_bug(error):
                moved = listed([binding.paths[slot] for slot in slots])
                error.text += f"\n  Equal elements hide this. It shows once {moved} is jittered."
                raise
            if is_interruption(error):
                raise


def _compare(call: Call, columns: range) -> None:
    __tracebackhide__ = True
    if "backward_ad" in call.usable:
        with asking_for("reverse-mode AD"):
            call.compare_jacobians(call.reverse, columns)
    if "forward_ad" in call.usable:
        forward_ad.compare(call, columns)


def _is_flat(values: Tensor) -> bool:
    """Whether the elements take two values at most, as in ones, zeros or an identity matrix.

    One or two elements cannot take more, so they must be equal, or one of them a round number.
    """
    flat = values.reshape(-1)
    others = flat[flat != flat[:1]]
    if flat.numel() == 1 + others.numel() <= 2:
        return any(frexp(abs(each))[0] in (0, 0.5) for each in flat.tolist())  # 0, or a power of 2
    return bool(flat.numel()) and bool((others == others[:1]).all())


def _jitter(call: Call, kept: Kept) -> None:
    """Toward zero, and from zero upward, which keeps a scale positive and a probability one."""
    values = kept.values
    shares = call.draws.vector(values.numel()).abs().mul(_JITTER).view(values.shape)
    shares = shares.to(values.real.dtype).to(values.device)
    kept.memory.copy_(values * (1 - shares) + shares * (values == 0))
