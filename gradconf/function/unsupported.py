"""What `unsupported` means: an error which says that a function lacks what a check asks for.

Every other error may be a bug, so it keeps its own type and text.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import extract_tb, walk_tb

from torch.autograd import Function

from gradconf.errors import ConfigError, PolicyError
from gradconf.failure import CheckFailed, CheckNotImplemented
from gradconf.function.graph import operator_name
from gradconf.function.interruptions import is_interruption

_ANY_FEATURE = (
    r"NotImplementedError|not (yet |currently )?(implemented|supported)|unsupported(?! operand)"
    r"|(does not|doesn't|don't|do not) (yet |currently )?support|no autograd formula"
)
# How torch, and Python where a tensor is missing, word the refusal of one feature.
_NO_MEMORY = r"data pointer|access storage|have storage|numpy"
_BATCHED = rf"vmap|batch(ing|ed)|{_NO_MEMORY}"
UNDEFINED = r"NoneType|\bNone\b|undefined"
LAYOUT = r"contiguous|stride|view size|storage.offset|memory.format|channels.last|align"
BACKWARD_GRAPH = r"once_differentiable|compatible with \.grad"
BATCHING = rf"{_BATCHED}|compatible with \.grad"
TRANSFORM = rf"functorch|torch\.func|setup_context|{_BATCHED}"
COMPILER = r"^torch\._(dynamo|inductor|subclasses)|fake"
FROZEN = r"requires?.grad"

_BUILT_IN = re.compile(
    r"(?:forward AD with|derivative for|rule not implemented for) '?([\w:.]*\w)", re.I
)
_LONGEST_SUMMARY = 300  # characters; torch's errors can list every backend


def is_refusal(error: BaseException, wording: str = "") -> bool:
    """`wording` is a pattern for the words that refuse the feature in question."""
    if isinstance(error, CheckFailed | ConfigError | PolicyError) or is_interruption(error):
        return False
    if isinstance(error, NotImplementedError):
        return True
    text = f"{type(error).__module__}.{type(error).__name__}: {error}"
    if isinstance(error, AssertionError) and not str(error):  # as `assert x.is_contiguous()`
        text += extract_tb(error.__traceback__)[-1].line or ""
    general = isinstance(error, RuntimeError) and re.search(_ANY_FEATURE, text, re.I)
    return bool(general or (wording and re.search(wording, text, re.I)))


@contextmanager
def asking_for(what: str, wording: str = "") -> Iterator[None]:
    """Turn a refusal into `unsupported`. Another error only gains a note of what was asked."""
    __tracebackhide__ = True
    try:
        yield
    except CheckFailed:
        raise
    except Exception as error:
        if is_refusal(error, wording):
            raise _unsupported(what, error) from error
        if wording:
            error.add_note(f"Raised when gradconf tried {what}.")
        raise


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:_LONGEST_SUMMARY]
    return f"{type(error).__name__}: {first_line}"


def _unsupported(what: str, error: BaseException) -> CheckFailed:
    operator = _operator(error)
    text = f"{operator or 'the function'} does not support {what}"
    kind = CheckNotImplemented if isinstance(error, NotImplementedError) else CheckFailed
    return kind("unsupported", f"{text}\n  {summary(error)}", operator=operator)


def _operator(error: BaseException) -> str | None:
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == Function.__module__:
            names = frame.f_locals
            function = getattr(names.get("self"), "_forward_cls", names.get("cls"))
            if isinstance(function, type):
                return operator_name(function)
    named = _BUILT_IN.search(str(error))
    return named[1] if named else None
