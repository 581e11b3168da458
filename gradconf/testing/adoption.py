"""Making torch's `gradcheck` and `gradgradcheck` resolve to gradconf's for one run."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from typing import Any

import gradconf


def adopt(undo: ExitStack) -> None:
    # The package's attribute `gradcheck` is the function, which hides the module of that name.
    holders = [import_module("torch.autograd"), sys.modules["torch.autograd.gradcheck"]]
    for name in ("gradcheck", "gradgradcheck"):
        ours = getattr(gradconf, name)  # loaded first, so that it finds torch's own checker
        original = getattr(holders[0], name)
        stand_in = _stand_in(original, ours, undo)
        for holder in holders:
            undo.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, stand_in)


def _stand_in(
    original: Callable[..., bool], ours: Callable[..., bool], undo: ExitStack
) -> Callable[..., bool]:
    """Modules keep what they imported, so after the run it leads back to torch."""
    targets = [original, ours]
    undo.callback(targets.pop)

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> bool:
        __tracebackhide__ = True
        return targets[-1](*args, **kwargs)

    return stand_in
