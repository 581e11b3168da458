"""Whether anyone will read the culprit of a failure, whose search can cost as much as the check."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gradconf.config import stack
from gradconf.policy.gates import Gates

_chosen: ContextVar[bool | None] = ContextVar("gradconf_names_culprits", default=None)


@contextmanager
def naming_culprits(choice: bool | None) -> Iterator[None]:
    """`None` leaves it to the rules."""
    token = _chosen.set(choice)
    try:
        yield
    finally:
        _chosen.reset(token)


def wants_culprit(check: str | None, error: Exception) -> bool:
    """A failure that a rule absorbs as it stands is never shown."""
    if (choice := _chosen.get()) is not None:
        return choice
    test = stack.running_test()
    return not (check and Gates(test, stack.frames_of(test)).absorbing(check, error))
