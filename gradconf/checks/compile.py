"""Outputs and gradients under `torch.compile` agree with eager mode."""

import warnings
from types import FunctionType
from typing import Any

import torch

from gradconf.call import Call
from gradconf.errors import ConfigError, unknown_name
from gradconf.function.attempts import overriding
from gradconf.function.registrations import require_true_registrations
from gradconf.function.unsupported import COMPILER, asking_for


def run(call: Call) -> None:
    __tracebackhide__ = True
    warnings.filterwarnings("ignore", module=r"torch\.")  # from the compiler, about itself
    binding, backend = call.binding, call.settings.compile_backend
    if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        source = call.settings.source("compile_backend")
        raise ConfigError(f"{source}: {unknown_name('compile_backend', backend, known)}")
    eager, _ = binding.func, call.plain
    require_true_registrations(lambda: call.variant({}))

    def entry(*arguments: Any, **kwargs: Any) -> Any:
        return eager(*arguments, **kwargs)

    # Dynamo caches by code object, and silently runs eagerly once one has had too many variants.
    fresh = FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    with (
        overriding(binding, "func", torch.compile(fresh, backend=backend, dynamic=False)),
        asking_for(f"torch.compile with the backend {backend}", COMPILER),
    ):
        compiled = call.variant({}, "under torch.compile")
    call.require_same_run(compiled, "under torch.compile")
