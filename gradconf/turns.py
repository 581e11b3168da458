"""Checks take turns, since the random state and forward AD's dual level are global."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cached_property
from traceback import walk_stack

import torch
from torch.autograd.graph import _engine_run_backward

from gradconf.config import stack

_PATIENCE = 0.05  # seconds between looks at what the holder of the turn is doing


class _Turn:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: tuple[int, tuple[stack.Frame, ...]] = 0, ()  # a thread, and its blocks

    @cached_property
    def inner(self) -> "_Turn":
        """For the checks that the holder's backward pass is waiting for."""
        return _Turn()


_outermost = _Turn()


def _renew() -> None:
    global _outermost
    _outermost = _Turn()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew)


@contextmanager
def own_turn() -> Iterator[None]:
    """Wait for other checks. One that a backward pass starts goes ahead, in that pass's scope."""
    turn, inherited = _outermost, _blocks_of_the_backward_pass()
    while not turn.lock.acquire(timeout=_PATIENCE):
        thread, blocks = turn.holder
        if _waits_in_backward(thread):
            turn, inherited = turn.inner, blocks
    previous, own = turn.holder, stack.blocks.get()
    try:
        if inherited:
            stack.blocks.set(tuple(dict.fromkeys((*inherited, *own))))
        turn.holder = threading.get_ident(), stack.blocks.get()
        # Our own backward passes stay on this thread, whatever their device.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        if inherited:
            stack.blocks.set(own)
        turn.holder = previous
        turn.lock.release()


def _blocks_of_the_backward_pass() -> tuple[stack.Frame, ...]:
    """Recent versions of torch hand the context of `backward()` to a device's thread."""
    if not torch._C._is_key_in_tls("context"):
        return ()
    context = torch._C._get_obj_in_tls("context")
    return context.get(stack.blocks, ()) if isinstance(context, Context) else ()


def _waits_in_backward(thread: int) -> bool:
    """Whether a thread is inside a backward pass, and there waits for another thread."""
    top = sys._current_frames().get(thread)
    if top is None or top.f_globals is not vars(threading):
        return False
    return any(frame.f_code is _engine_run_backward.__code__ for frame, _ in walk_stack(top))
