"""`when`: decorators that apply to some parametrizations of a test."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, cast
from unittest import SkipTest

from gradconf.config import stack
from gradconf.config.caller import caller
from gradconf.config.stack import Frame, RunningTest
from gradconf.errors import ConfigError
from gradconf.policy.tiers import enforce_tier, slow
from gradconf.scopes.scope import Scope, Target
from gradconf.scopes.wrapping import class_scopes, copy_function, scoped, scopes_on, wrap

Decorator = Callable[[Any], Any]


def when(
    condition: bool | Callable[..., object], *decorators: Decorator
) -> Callable[[Target], Target]:
    """Apply decorators if a bool is true, or a predicate on the test's parameters holds."""
    source = caller("when")
    if not decorators or not all(map(callable, decorators)):
        raise ConfigError(f"{source}: give at least one decorator after the condition")
    if callable(condition):
        return lambda target: Conditional(condition, decorators, source).decorate(target)
    if isinstance(condition, str):
        raise ConfigError(f"{source}: the condition must be a bool or a predicate, not a string")
    return lambda target: _apply(decorators if condition else (), target)


def _apply(decorators: Iterable[Decorator], target: Any) -> Any:
    return reduce(lambda inner, decorator: decorator(inner), list(decorators)[::-1], target)


class Conditional:
    """A predicate on one test. It is asked as early as the runner knows the parameters."""

    def __init__(
        self, predicate: Callable[..., object], decorators: tuple[Decorator, ...], source: str
    ) -> None:
        self._predicate = predicate
        self._wanted = inspect.signature(predicate).parameters
        self._decorators = decorators
        self._source = source
        self.instantiated = False  # torch has put the runner's decorators on each variant

        # Every supported decorator leaves attributes, which a stand-in shows without a test.
        def blank() -> None: ...  # no lambda: a pytest mark would take that for its argument

        stand_in = _apply(decorators, blank)
        self.scopes = scopes_on(stand_in)
        self.marks: list[Any] = getattr(stand_in, "pytestmark", [])
        self.skip_reason: str | None = getattr(stand_in, "__unittest_skip_why__", None)
        self.expects_failure: bool = getattr(stand_in, "__unittest_expecting_failure__", False)

    def holds(self, parameters: Mapping[str, Any]) -> bool | None:
        """The predicate's answer, or `None` if it needs a parameter that is not given."""
        if self._missing(parameters):
            return None
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._wanted.values())
        given = {name: v for name, v in parameters.items() if takes_all or name in self._wanted}
        return bool(self._predicate(**given))

    def decorate(self, target: Target) -> Target:
        if isinstance(target, type):
            for name in dir(target):
                if name.startswith("test") and callable(test := getattr(target, name)):
                    own = Conditional(self._predicate, self._decorators, self._source)
                    setattr(target, name, own.decorate(test))
            return target

        def open_frames(instance: object, args: Any, kwargs: Any) -> list[Frame]:
            return self._open(self._arguments(target, instance, args, kwargs))

        wrapper = wrap(target, scoped(target, open_frames), self)
        wrapper.parametrize_fn = self._for_torch(getattr(target, "parametrize_fn", None))
        return cast(Target, wrapper)

    def _missing(self, parameters: Mapping[str, Any]) -> list[str]:
        return [
            name
            for name, each in self._wanted.items()
            if name not in parameters
            and each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]

    def _arguments(self, target: Any, instance: object, args: Any, kwargs: Any) -> dict[str, Any]:
        test = stack.running_test()
        declared = inspect.signature(target).parameters
        defaults = {name: p.default for name, p in declared.items() if p.default is not p.empty}
        positional = zip(declared, args if instance is None else (instance, *args), strict=False)
        return {**defaults, **(test.parameters if test else {}), **dict(positional), **kwargs}

    def _open(self, parameters: Mapping[str, Any]) -> list[Frame]:
        holds, test = self.holds(parameters), stack.running_test()
        if holds is None:
            raise ConfigError(
                f"{self._source}: the predicate takes {', '.join(self._missing(parameters))}, "
                f"but the test's parameters are: {', '.join(parameters) or 'none'}"
            )
        if slow in self.scopes and not holds and test and is_slow(test, parameters) is False:
            enforce_tier(is_slow=False)
        if not holds:
            return []
        if not self.instantiated:
            self._instruct_runner(test)
        if test is not None:
            test.decorators = (*test.decorators, *self.scopes)
        return [
            frame
            for scope in self.scopes
            for frame in (
                scope._open(parameters) if isinstance(scope, Conditional) else [scope.open()]
            )
        ]

    def _instruct_runner(self, test: RunningTest | None) -> None:
        """Skip, or expect a failure, from inside a test whose parameters were unknown before."""
        if self.skip_reason is not None:
            raise SkipTest(self.skip_reason)
        for mark in self.marks:
            if mark.name == "skip" or (mark.name == "skipif" and any(mark.args)):
                given = mark.args[0] if mark.name == "skip" and mark.args else "skipped"
                raise SkipTest(mark.kwargs.get("reason", given))
        if test is not None and test.instruct is not None:
            test.instruct(self)
        elif self.expects_failure:
            raise ConfigError(
                f"{self._source}: unittest must know of an expected failure before the test "
                "starts. Use a bool, torch's parametrization, gradconf.broken, or pytest"
            )

    def _for_torch(self, inner: Any) -> Callable[..., Iterator[Any]]:
        """Join torch's parametrization, which asks each variant for its decorators."""

        def extend(decorators_for: Any) -> Callable[[Mapping[str, Any]], list[Decorator]]:
            def decorators(parameters: Mapping[str, Any]) -> list[Decorator]:
                holds = self.holds(parameters)
                self.instantiated = holds is not None
                own = [d for d in self._decorators if d is slow or not isinstance(d, Scope)]
                # Variants share one function, which `expectedFailure` would mark for them all.
                return [*decorators_for(parameters), *([copy_function, *own] if holds else ())]

            return decorators

        def parametrize_fn(test: Any, generic_cls: Any, device_cls: Any) -> Iterator[Any]:
            plain: list[Any] = [(test, "", {}, lambda parameters: [])]
            for *variant, decorators_for in (
                inner(test, generic_cls, device_cls) if inner else plain
            ):
                yield (*variant, extend(decorators_for))

        return parametrize_fn


def is_slow(test: RunningTest, parameters: Mapping[str, Any]) -> bool | None:
    """Whether a test is in the slow tier, or `None` if only its arguments can tell."""
    scopes = (*class_scopes(test.case_class), *test.decorators)
    answers = [
        scope.holds(parameters)
        for scope in scopes
        if isinstance(scope, Conditional) and slow in scope.scopes and not scope.instantiated
    ]
    if slow in scopes or True in answers:
        return True
    return None if None in answers else False
