"""Strict checks for `unittest`."""

from contextlib import ExitStack
from typing import Any, cast
from unittest import TestCase

from gradconf.config import stack
from gradconf.config.fields import Layer
from gradconf.config.stack import Frame
from gradconf.policy.conditions import is_slow
from gradconf.policy.tiers import enforce_tier
from gradconf.scopes.cases import guard, running_case
from gradconf.scopes.scope import Scope


class _StrictTest(Scope):
    def open(self) -> Frame:
        test = stack.running_test()
        if test is not None and (slow := is_slow(test, test.parameters)) is not None:
            enforce_tier(slow)
        return super().open()


class GradTestMixin:
    """Makes the tests of any `TestCase` strict, and restores the settings after each one."""

    _gradconf_base_scopes = (_StrictTest(Layer({"strict": True}, "GradTestMixin")),)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, TestCase):
            guard(cls)

    def setUp(self) -> None:
        with ExitStack() as undo:
            undo.enter_context(running_case(cast(TestCase, self)))  # for a call outside run()
            undo.callback(stack.restore, stack.blocks.get())
            cast(TestCase, super()).setUp()
            self._gradconf_restore = undo.pop_all().close

    def tearDown(self) -> None:
        try:
            cast(TestCase, super()).tearDown()
        finally:
            if restore := vars(self).pop("_gradconf_restore", None):
                restore()


class GradTestCase(GradTestMixin, TestCase):
    """A `unittest.TestCase` in which `gradcheck` runs the strict checks."""
