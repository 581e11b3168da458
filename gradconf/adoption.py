"""Making torch's `gradcheck` and `gradgradcheck` resolve to gradconf's. Imports no torch."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import wraps
from types import ModuleType
from typing import Any
from unittest import TestCase

import wrapt

import gradconf
from gradconf.scopes import wrapping
from gradconf.scopes.cases import guarded

Checker = Callable[..., bool]

_adoptions: list["Adoption"] = []
_guards: list[Any] = []  # unittest's own `run`, once for each open `adopt()`
_stand_ins: dict[Checker, Checker] = {}  # by torch's own function


class Adoption(ExitStack):
    """Lasts from its creation until it is closed, and covers the calls for which it `applies`."""

    def __init__(self, applies: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self.applies = applies
        _adoptions.append(self)
        self.callback(_end, self)
        # Torch reads variables such as OMP_NUM_THREADS as it loads, so its import is left to the
        # user. The hook runs at once if that has happened.
        wrapt.register_post_import_hook(_install, "torch.autograd")


def adopt() -> Adoption:
    """Send calls of torch's checker to gradconf, for good or until the end of a `with` block.

    Meanwhile every `unittest.TestCase` runs under its project's `[tool.gradconf]`.
    """
    adoption = Adoption()
    _guards.append(_guards[-1] if _guards else TestCase.run)
    adoption.callback(_unguard)
    setattr(TestCase, "run", guarded("run", _guards[0]))  # noqa: B010
    return adoption


def _unguard() -> None:
    run = _guards.pop()
    if not _guards:
        setattr(TestCase, "run", run)  # noqa: B010


def _install(_autograd: object) -> None:
    if not _adoptions:
        return
    if not _stand_ins:
        # The package's attribute `gradcheck` is the function, which hides the module of that name.
        module = sys.modules["torch.autograd.gradcheck"]
        for name in ("gradcheck", "gradgradcheck"):
            original = getattr(module, name)
            _stand_ins[original] = _stand_in(name, original)
    _rebind(_stand_ins.items())


def _end(adoption: Adoption) -> None:
    _adoptions.remove(adoption)
    if not _adoptions:
        _rebind((stand_in, original) for original, stand_in in _stand_ins.items())


def _rebind(pairs: Iterable[tuple[Checker, Checker]]) -> None:
    """Replace functions in every module, since imports usually come before the adoption."""
    replacements = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = ModuleType.__getattribute__(module, "__dict__")  # wakes no lazy module
            for name, value in list(names.items()):
                if id(value) in replacements:
                    names[name] = replacements[id(value)]


def _stand_in(name: str, original: Checker) -> Checker:
    """Objects may keep what they were given, so outside an adoption it leads back to torch."""

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> bool:
        __tracebackhide__ = True
        module = str(sys._getframe(1).f_globals.get("__name__"))
        # The engine asks torch under `use_probes=False`; a decorator only passes a user's call on.
        from_engine = module.startswith("gradconf.") and module != wrapping.__name__
        adopted = not from_engine and any(each.applies() for each in tuple(_adoptions))
        checker: Checker = getattr(gradconf, name) if adopted else original
        return checker(*args, **kwargs)

    return stand_in
