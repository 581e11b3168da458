"""Outputs and gradients under `torch.compile` agree with eager mode."""

import warnings
from types import FunctionType
from typing import Any

import torch

from gradconf.call import Call
from gradconf.errors import ConfigError, unknown_name
from gradconf.function.unsupported import unsupported


def run(call: Call) -> None:
    __tracebackhide__ = True
    warnings.filterwarnings("ignore", module=r"torch\.")  # from the compiler, about itself
    binding, backend = call.binding, call.settings.compile_backend
    if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
        source = call.settings.source("compile_backend")
        raise ConfigError(f"{source}: {unknown_name('compile_backend', backend, known)}")
    eager = binding.func

    def entry(*arguments: Any) -> Any:
        return eager(*arguments)

    # Dynamo caches by code object, and silently runs eagerly once one has had too many variants.
    fresh = FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    binding.func = torch.compile(fresh, backend=backend, dynamic=False)
    try:
        compiled = call.variant({})
    except Exception as error:
        raise unsupported(f"torch.compile with the backend {backend}", error) from error
    finally:
        binding.func = eager
    call.require_same_run(compiled, "under torch.compile")
