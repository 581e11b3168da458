"""A counter on the terminal for work that turns out to be long."""

import sys
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")
PATIENCE = 3.0  # seconds


def with_progress(items: Sequence[Item], what: str) -> Iterator[Item]:
    due, line = monotonic() + PATIENCE, ""
    try:
        for done, item in enumerate(items):
            if monotonic() >= due and sys.stderr is not None and sys.stderr.isatty():
                line = f"gradconf: full Jacobian, {what}: {done / len(items):.0%}"
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
                due = monotonic() + 0.2
            yield item
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
