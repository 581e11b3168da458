"""`slow`, and the tier that decides which tests run."""

from unittest import SkipTest

from gradconf.config.environment import TIER, environment
from gradconf.config.stack import Frame, running_test
from gradconf.scopes.scope import Scope


def skip_reason(is_slow: bool, tier: str) -> str | None:
    """Why `tier` leaves a test out, with the way to run it."""
    own = "slow" if is_slow else "fast"
    if tier in (own, "all"):
        return None
    return f"a {own} test: run it with {TIER}={own} or {TIER}=all (pytest: --gradconf-tier={own})"


def enforce_tier(is_slow: bool) -> None:
    test = running_test()
    if reason := skip_reason(is_slow, (test and test.tier) or environment().tier):
        raise SkipTest(reason)


class _Slow(Scope):
    """Puts a test, or every test of a class, in the slow tier."""

    def open(self) -> Frame:
        enforce_tier(is_slow=True)
        return super().open()

    def __enter__(self) -> None:
        raise TypeError("gradconf.slow is a decorator: the tier is chosen before a test starts")


slow: Scope = _Slow()
