"""Scoped defaults and a fast full-Jacobian verdict for PyTorch's gradient checks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradconf.adoption import adopt as adopt
    from gradconf.config.fields import Settings as Settings
    from gradconf.config.stack import current as current
    from gradconf.errors import ConfigError as ConfigError
    from gradconf.errors import PolicyError as PolicyError
    from gradconf.failure import CheckFailed as CheckFailed
    from gradconf.failure import GradcheckError as GradcheckError
    from gradconf.policy.conditions import when as when
    from gradconf.policy.expectations import broken as broken
    from gradconf.policy.expectations import crashes as crashes
    from gradconf.policy.tiers import slow as slow
    from gradconf.reporting import Report as Report
    from gradconf.reporting import report as report
    from gradconf.scopes.scope import disable as disable
    from gradconf.scopes.scope import enable as enable
    from gradconf.scopes.scope import settings as settings
    from gradconf.shims import gradcheck as gradcheck
    from gradconf.shims import gradgradcheck as gradgradcheck
    from gradconf.testing.mixin import GradTestCase as GradTestCase
    from gradconf.testing.mixin import GradTestMixin as GradTestMixin
    from gradconf.testing.samples import check_samples as check_samples
    from gradconf.watching.watch import watch as watch
else:
    # Names load on first use, so that scopes, the plugin and the commands never pay for torch.
    _MODULES = {
        "CheckFailed": "failure",
        "ConfigError": "errors",
        "GradTestCase": "testing.mixin",
        "GradTestMixin": "testing.mixin",
        "GradcheckError": "failure",
        "PolicyError": "errors",
        "Report": "reporting",
        "Settings": "config.fields",
        "adopt": "adoption",
        "broken": "policy.expectations",
        "check_samples": "testing.samples",
        "crashes": "policy.expectations",
        "current": "config.stack",
        "disable": "scopes.scope",
        "enable": "scopes.scope",
        "gradcheck": "shims",
        "gradgradcheck": "shims",
        "report": "reporting",
        "settings": "scopes.scope",
        "slow": "policy.tiers",
        "watch": "watching.watch",
        "when": "policy.conditions",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'gradconf' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"gradconf.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
