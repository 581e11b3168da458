"""`watch`: record calls during a block, and check them after it."""

import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradconf.config.caller import caller
from gradconf.config.fields import Layer, make_layer
from gradconf.policy.watched import Found, merged
from gradconf.turns import own_turn
from gradconf.watching.recorder import Recorder
from gradconf.watching.trials import watched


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
                self._found += merged(watched(each, self._layer) for each in seen.values())


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """The checks put torch's generators back themselves."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpys := sys.modules.get("numpy.random"):
            undo.callback(numpys.set_state, numpys.get_state())
        yield
