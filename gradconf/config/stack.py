"""What is in force: the running test, which every thread sees, and a ContextVar of blocks."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, Token
from functools import cached_property
from pathlib import Path
from threading import get_ident
from typing import Any

from gradconf.config.environment import environment
from gradconf.config.fields import Layer, Settings, resolve
from gradconf.config.project import Project


class Frame:
    """One entry into a scope."""

    closed = False
    shared = False  # seen from outside the context that opened it
    token: "Token[tuple[Frame, ...]]"

    def __init__(self, owner: object, layer: Layer | None = None) -> None:
        self.owner = owner
        self.layer = layer

    def finish(self) -> None:
        """Called when the scope ends without an error. May raise one."""


class RunningTest:
    """The test that a runner is executing, from before its set-up until after its clean-up."""

    project = Project(Path())
    file, _name = Path(), ""
    case: object = None  # the TestCase instance, once its guard has claimed this test
    case_class: type | None = None
    decorators: Sequence[object] = ()  # the scopes on the test function
    parameters: Mapping[str, Any] = {}
    instruct: Callable[[Any], None] | None = None  # hands pytest the marks of a `when`
    fixture_blocks: Callable[[], list[Frame]] = list  # asked anew, as a test may request more
    tier: str | None = None
    surveying = False
    ledger: Frame | None = None  # kept by the policy

    def __init__(self) -> None:
        self.frames: list[Frame] = []  # class decorators, markers, then function decorators
        self.thread = get_ident()
        self._outer = blocks.get()
        self.inherited = share(self._outer)  # blocks from before the test

    def locate(self, project: Project, file: Path, name: str) -> None:
        self.project, self.file, self._name = project, file, name
        self.tier = environment().tier  # held, since a fixture may clear the variables

    @cached_property
    def test_id(self) -> str:
        return self.project.test_id(self.file, self._name)

    def begin(self) -> None:
        blocks.set(())
        _running.append(self)

    def finish(self) -> None:
        """Give the verdicts that wait for the end of the test's body."""
        for frame in (*reversed(self.frames), self.ledger):
            if frame is not None and not frame.closed:
                frame.finish()

    def end(self) -> None:
        restore(())
        blocks.set(self._outer)
        _running.remove(self)


blocks: ContextVar[tuple[Frame, ...]] = ContextVar("gradconf_blocks", default=())
_running: list[RunningTest] = []
_open: dict[Frame, None] = {}  # ordered, to find a block that is left from another context


def current() -> Settings:
    """The settings in force here."""
    test = running_test()
    return resolve(layers_of(test, frames_of(test)))


def running_test() -> RunningTest | None:
    """The test of this thread. A thread without one works for the latest test."""
    if not _running:
        return None
    tests, thread = _running[::-1], get_ident()
    for test in tests:
        if test.thread == thread:
            return test
    return tests[0] if tests else None


def frames_of(test: RunningTest | None) -> list[Frame]:
    """The open frames, lowest first."""
    own = blocks.get()
    outer = (*test.frames, *test.inherited, *test.fixture_blocks()) if test else ()
    found = dict.fromkeys((*outer, *own)) if outer else own
    return [frame for frame in found if not frame.closed]


def layers_of(test: RunningTest | None, frames: list[Frame]) -> tuple[Layer, ...]:
    project = test.project.layers if test else ()
    return (*project, *environment().layers, *[frame.layer for frame in frames if frame.layer])


def push(frame: Frame) -> None:
    _open[frame] = None
    frame.token = blocks.set((*blocks.get(), frame))


def pop(owner: object) -> Frame | None:
    """Remove the latest frame of `owner`, wherever it lies and whichever context opened it."""
    stack = blocks.get()
    frame = _latest(stack, owner) or _latest(tuple(_open), owner)
    if frame is None:  # the end of its test has removed it
        return None
    del _open[frame]
    try:
        blocks.reset(frame.token)
    except ValueError:  # another context holds it, and only the flag reaches there
        frame.shared = True
    # A plain frame stays open for tasks that were started inside its block.
    frame.closed = frame.shared
    blocks.set(tuple([each for each in stack if each is not frame and not each.closed]))
    return frame


def share(frames: Sequence[Frame]) -> list[Frame]:
    """Let frames be held outside the ContextVar, and still end with their blocks."""
    for frame in frames:
        frame.shared = True
    return list(frames)


def restore(snapshot: tuple[Frame, ...]) -> None:
    """Close every block that was opened since `snapshot = blocks.get()`."""
    for frame in blocks.get():
        if frame not in snapshot:
            frame.closed = True
            _open.pop(frame, None)
    blocks.set(snapshot)


def _latest(frames: tuple[Frame, ...], owner: object) -> Frame | None:
    for frame in reversed(frames):
        if frame.owner is owner and frame in _open:
            return frame
    return None
