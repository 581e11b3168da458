"""Turning an operator's refusal into a failure that names the operator."""

import re
from traceback import walk_tb

from torch.autograd import Function

from gradconf.failure import CheckFailed, CheckNotImplemented

_REFUSAL = re.compile(r"not (yet )?(implemented|supported)|(does not|doesn't|don't) support", re.I)
_BUILT_IN = re.compile(
    r"(?:forward AD with|derivative for|rule not implemented for) '?([\w:.]*\w)", re.I
)


def is_refusal(error: Exception) -> bool:
    """Whether an error says that something is not implemented, as opposed to showing a bug."""
    if isinstance(error, CheckFailed):
        return False
    return isinstance(error, NotImplementedError) or (
        isinstance(error, RuntimeError) and bool(_REFUSAL.search(str(error)))
    )


def unsupported(what: str, error: BaseException) -> CheckFailed:
    """The function raised `error` when it was asked for `what`."""
    operator = _operator(error)
    first_line = str(error).strip().partition("\n")[0][:300]
    text = f"{operator or 'the function'} does not support {what}"
    kind = CheckNotImplemented if isinstance(error, NotImplementedError) else CheckFailed
    return kind("unsupported", f"{text}\n  {type(error).__name__}: {first_line}", operator=operator)


def _operator(error: BaseException) -> str | None:
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == Function.__module__:
            names = frame.f_locals
            function = getattr(names.get("self"), "_forward_cls", names.get("cls"))
            if isinstance(function, type):
                return function.__name__
    named = _BUILT_IN.search(str(error))
    return named[1] if named else None
