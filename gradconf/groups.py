"""Varying many tensors in few runs, and narrowing a failure down to those that cause it."""

from collections.abc import Callable, Sequence

from gradconf.function.interruptions import is_interruption

_FEW = 8  # up to here, one run for each costs no more than the groups do


def is_few(items: Sequence[int]) -> bool:
    return len(items) <= _FEW


def groups(items: Sequence[int]) -> list[list[int]]:
    """Subsets such that for any two items, one subset has the first without the second.

    A few items each stand alone. Of many, there are two subsets for each bit of their positions.
    """
    if is_few(items):
        return [[each] for each in items]
    return [
        [each for position, each in enumerate(items) if position >> bit & 1 == value]
        for bit in range((len(items) - 1).bit_length())
        for value in (0, 1)
    ]


def narrowing(attempt: Callable[[list[int]], None], group: list[int]) -> None:
    """Run `attempt`. If it raises, raise the error of the smallest half that still does."""
    __tracebackhide__ = True
    try:
        attempt(group)
    except Exception as error:
        if len(group) == 1 or is_interruption(error):
            raise
        whole = error
    else:
        return
    narrowing(attempt, group[: len(group) // 2])
    narrowing(attempt, group[len(group) // 2 :])
    raise whole


def listed(paths: Sequence[str]) -> str:
    """Name some tensors in one short phrase that takes a verb in the singular."""
    if len(paths) == 1:
        return paths[0]
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return f"each of {', '.join(paths[:3])}{more}"
