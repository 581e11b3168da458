"""Adding the culprit to a failure, or finding that a stock operator is meant to fail so."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradconf.call import Call
from gradconf.checks import load
from gradconf.culprit.search import MOST_NAMED, checked_function, find_culprits
from gradconf.culprit.stand_ins import StandIns, Use
from gradconf.culprit.witness import witness_of
from gradconf.custom.intercept import kept_ready
from gradconf.failure import CheckFailed, failure
from gradconf.function.attempts import attempt
from gradconf.function.binding import Binding
from gradconf.function.interruptions import is_interruption
from gradconf.policy.readers import naming_culprits, wants_culprit

_MODES = ("backward_ad", "forward_ad")
_MOST_USES = 8  # of conventions that are tried one by one, at a whole check each
_ENTRY_LINES = 3  # of a message: its headline and the two numbers


def blamed(call: Call, error: CheckFailed, check: str | None) -> CheckFailed:
    """`error`, or a truer one. `check` is `None` for a comparison that some check has derived."""
    if error.cause not in ("wrong_gradient", "precision") or error.culprit is not None:
        return error
    checks = [check] if check else []
    if check in (None, "parameters"):
        checks = [mode for mode in _MODES if mode in call.usable]
    with naming_culprits(wants_culprit(check, error)), kept_ready(call.binding.functions):
        with _harmless(call):
            by_differences = set(checks) <= set(_MODES) and call.request.reference is None
            if by_differences and (truer := _without_conventions(call, error, checks)):
                return truer
        _name_culprit(call, error, checks)
    return error


@contextmanager
def _harmless(call: Call) -> Iterator[None]:
    """A function that objects to being looked into keeps its failure as it is."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
    finally:
        call.binding.restore()
        call.subject.forget_results()


def _name_culprit(call: Call, error: CheckFailed, checks: Sequence[str]) -> None:
    if error.cause != "wrong_gradient" or not wants_culprit(None, error):
        return
    with _harmless(call):
        if not (found := find_culprits(call, error, checks)):
            return
        error.culprit = named = "; ".join(each.label for each in found)
        # Whoever checks `Foo.apply` need not be told that Foo is at fault.
        if not ((own := checked_function(call)) and own.label in named):
            evidence = dict.fromkeys(each.evidence for each in found)
            # Before a hint, which guesses at what the culprit is known to do.
            known, hint, guess = error.text.partition("\n  Hint:")
            error.text = f"{known}\n  Culprit: {named}\n  {' '.join(evidence)}{hint}{guess}"


def _without_conventions(call: Call, error: CheckFailed, modes: list[str]) -> CheckFailed | None:
    listing = StandIns()
    with listing.on(call.binding):
        call.subject.run(call.binding.tensors)
    uses = [
        use for use in listing.uses if error.cause != "precision" or use.convention.is_staircase
    ]
    outer = [use for use in uses if not use.is_inner]
    # A Function need not share the convention of what it calls. Then a stand-in inside it makes a
    # mismatch of its own, so only a pass counts.
    if uses != outer and _passes(call, uses, error, modes):
        return _verdict_on(_fewest(call, uses, error, modes), listing.misused, error)
    if not outer:
        return None
    with _standing_in(call, outer) as plain:
        if (left := _failure_of(plain, modes)) is not None:
            if left.cause == "wrong_gradient":  # and at an entry that no convention touches
                _name_culprit(plain, left, modes)
                return left
            is_cleared = error.cause == "wrong_gradient" and witness_of(plain, error) is None
            return left if is_cleared and left.cause in ("kink", "precision") else None
    return _verdict_on(_fewest(call, outer, error, modes), listing.misused, error)


def _passes(call: Call, uses: Collection[Use], error: CheckFailed, modes: Sequence[str]) -> bool:
    def fails() -> bool:
        with _standing_in(call, uses) as plain:
            # Meeting the same wrong entry again takes a few evaluations, and finding it a hundred.
            has_entry = error.cause == "wrong_gradient" and "backward_ad" in modes
            if has_entry and witness_of(plain, error) is not None:
                return True
            return _failure_of(plain, modes) is not None

    return attempt(fails) is False


def _fewest(call: Call, uses: list[Use], error: CheckFailed, modes: Sequence[str]) -> list[Use]:
    for use in uses[:_MOST_USES]:
        others = [each for each in uses if each != use]
        uses = others if _passes(call, others, error, modes) else uses
    return uses


def _verdict_on(
    uses: list[Use], misused: Collection[Use], error: CheckFailed
) -> CheckFailed | None:
    """`uses` explain the whole mismatch. With none, the failure just does not recur."""
    for use in uses:
        if use in misused and use.convention.demand:
            error.culprit = use.label
            known = error.text.partition("\n  Hint:")[0]
            error.text = f"{known}\n  Culprit: {use.label}\n  {use.convention.demand.complaint}"
            return error
    return _by_design(error, uses) if uses else None


@contextmanager
def _standing_in(call: Call, uses: Collection[Use]) -> Iterator[Call]:
    def bind(*args: Any, **kwargs: Any) -> Binding:
        binding = call.request.bind(*args, **kwargs)
        binding.func = StandIns(uses).around(binding.func)
        return binding

    with Call.derived(call, call.request._replace(bind=bind)) as plain:
        yield plain


def _failure_of(call: Call, modes: Sequence[str]) -> CheckFailed | None:
    has_parameters = bool(call.binding.parameter_slots)
    try:
        for mode in modes:
            load(mode)(call)
        if has_parameters and "backward_ad" in modes:
            call.compare_jacobians(call.reverse, call.parameter_columns)
    except CheckFailed as error:
        return error
    return None


def _by_design(error: CheckFailed, uses: list[Use]) -> CheckFailed:
    uses = uses[:MOST_NAMED]
    named = "; ".join(each.label for each in uses)
    advice = dict.fromkeys(text for each, *_ in uses for text in (each.what, each.remedy))
    shown, *numbers = map(str.strip, error.text.splitlines()[:_ENTRY_LINES])
    fields = {name: value for name, value in vars(error).items() if name not in ("cause", "text")}
    return failure(
        "by_design",
        f"the gradient of {uses[0].convention.name} differs from finite differences by design",
        *advice,
        f"Culprit: {named}",
        f"Nothing else is wrong. It showed as: {shown}",
        *numbers,
        **fields | {"culprit": named},
    )
