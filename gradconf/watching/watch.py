"""`watch`: record calls during a block, and check them after it."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradconf.config.caller import caller
from gradconf.config.fields import Layer, make_layer, resolve
from gradconf.custom.identity import shortened
from gradconf.custom.recorded import Recorded
from gradconf.function.interruptions import is_interruption
from gradconf.policy.watched import Finding, Found, Watched, merged
from gradconf.runner import results_of
from gradconf.survey.findings import cause_of
from gradconf.turns import own_turn
from gradconf.watching.recorder import Recorder, Sample, Seen


def watch(**settings: bool | float | str | None) -> "_Watch":
    """Run the strict checks on the custom Functions that a `with` block calls, once it has ended.

    The block's variable then holds a line for each Function, and prints as a table.
    """
    return _Watch(make_layer({"strict": True, **settings}, caller("watch")))


class _Watch:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._undo = ExitStack()

    def __enter__(self) -> Found:
        self._recorder, self._found = Recorder(), Found()
        self._undo.enter_context(self._recorder.recording())
        return self._found

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._undo.close()
        seen, self._recorder = self._recorder.seen, Recorder()
        if error is None:
            with own_turn(), _leaving_no_trace():
                self._found += merged(_watched(each, self._layer) for each in seen.values())


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """The checks put torch's generators back themselves."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpys := sys.modules.get("numpy.random"):
            undo.callback(numpys.set_state, numpys.get_state())
        yield


def _watched(seen: Seen, layer: Layer) -> Watched:
    findings, checked, refusal = [], 0, seen.refusal
    for sample in sorted(seen.samples.values(), key=lambda each: each.size):
        try:
            findings += _findings(sample, layer)
            checked += 1
        except Exception as error:  # it may need what the watched code has since torn down
            if not isinstance(error, MemoryError | OSError) and is_interruption(error):
                raise
            refusal = f"it raised when it was called again: {error!r}"
    if sum(each.cause == "vacuous" for each in findings) < checked:  # one call did test something
        findings = [each for each in findings if each.cause != "vacuous"]
    name, place = seen.identity.name, shortened(seen.identity.place)
    return Watched(name, place, seen.calls, checked, seen.is_reached, tuple(findings), refusal)


def _findings(sample: Sample, layer: Layer) -> list[Finding]:
    settings = resolve((*sample.layers, layer))

    def run(recorded: Recorded, checks: list[str]) -> list[Finding]:
        with recorded.as_it_ran() as request:
            results = results_of(request, sample.gates, settings, checks, blames=False)
        errors = [(each.check, each.error) for each in results if each.error is not None]
        return [Finding(check, cause_of(error), _text(check, error)) for check, error in errors]

    found = run(sample.recorded, list(filter(sample.gates.allows, settings.checks)))
    undecided = [each.check for each in found if each.cause in ("precision", "too_large")]
    if undecided and (wide := sample.recorded.widened()):
        try:
            again = run(wide, undecided)
        except Exception as error:  # a kernel may well refuse double precision
            if is_interruption(error):
                raise
            return found
        if all(each.cause != "error" for each in again):
            return [each for each in found if each.check not in undecided] + again
    return found


def _text(check: str, error: Exception) -> str:
    text = repr(error) if cause_of(error) == "error" else str(error)
    return text.removeprefix(f"{check}: ")
