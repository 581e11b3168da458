import os
import signal
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import gradconf
from tests import mutants

_TESTS = Path(__file__).parents[1]
_FILES = [
    *sorted(_TESTS.glob("*/test_thresholds.py")),
    _TESTS / "jacobian/test_bound.py",
    _TESTS / "function/test_reverse.py",
]
_PASSED, _FAILED, _CRASHED = range(3)
_PATIENCE = 20  # seconds of CPU for one test, after which a mutant is taken to hang


def thresholds():
    """Each threshold changed a hundredfold and each route switched off: does a test fail?

    ONLY=TEXT tries those whose name contains the text."""
    options = ["-qq", "--tb=line", "-pno:cacheprovider", "-pno:gradconf", "-s", "--no-summary"]
    pytest.main([*options, *map(str, _FILES)], plugins=[_Trial(os.environ.get("ONLY", ""))])


class _Trial:
    """Runs the tests once to see what each reads, and then some of them for each mutant."""

    def __init__(self, only):
        self._only = only
        self._reads, self._seconds = {}, Counter()
        self._status = _PASSED

    def pytest_runtestloop(self, session):
        for item in session.items:
            with mutants.reading() as self._reads[item]:
                if self._run(item) != _PASSED:
                    pytest.exit(f"{item.nodeid} fails with nothing changed")
        caught, every = defaultdict(dict), [*mutants.routes(), *mutants.thresholds()]
        named = {label for item in session.items for label in _named_by(item)}
        for label in sorted(named - {mutant.label for mutant in every}):
            print(f"{label}: named by a test, but there is no such threshold")
        for mutant in every:
            if self._only in mutant.name:
                caught[mutant.name][mutant.change] = self._is_caught(mutant)
        _summarize(caught)
        return True

    def pytest_report_teststatus(self):
        return "", "", ""

    def pytest_runtest_makereport(self, item, call):
        self._seconds[item] += call.duration
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            verdicts = (AssertionError, pytest.fail.Exception, gradconf.CheckFailed)
            self._status = _FAILED if call.excinfo.errisinstance(verdicts) else _CRASHED

    def _run(self, item):
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        return self._status

    def _is_caught(self, mutant):
        """The tests that name it come first, and then all that read it, the quickest first."""
        named = [item for item in self._reads if mutant.label in _named_by(item)]
        if named and self._fails(mutant, named):
            return True
        others = [
            item
            for item in sorted(self._reads, key=self._seconds.get)
            if item not in named and (mutant.reader is None or mutant.reader in self._reads[item])
        ]
        is_caught = self._fails(mutant, others)
        if named or not is_caught:
            note = ", but not by the test that names it" if is_caught else ""
            print(f"{mutant.label}: {'caught' if is_caught else 'survives'}{note}", flush=True)
        return is_caught

    def _fails(self, mutant, items):
        status = self._in_a_child(mutant.apply, items)
        if status == _CRASHED and mutant.change == "down":  # a count cannot be a fraction
            status = self._in_a_child(lambda: mutant.apply(whole=True), items)
        return status != _PASSED

    def _in_a_child(self, change, items):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        status = _CRASHED
        try:
            change()
            for item in items:
                signal.setitimer(signal.ITIMER_PROF, _PATIENCE)
                if self._run(item) != _PASSED:
                    break
            status = self._status
        finally:
            os._exit(status)


def _named_by(item):
    return getattr(item.function, "catches", ())


def _summarize(caught):
    groups = defaultdict(list)
    for name, changes in caught.items():
        ways = sum(changes.values())
        if "off" in changes:
            groups["routes caught" if ways else "routes not caught"].append(name)
        else:
            words = ("neither direction", "one direction", "both directions")[ways]
            groups[f"thresholds caught in {words}"].append(name)
    for title, names in sorted(groups.items()):
        listed = f" ({', '.join(names)})" if "not" in title or "neither" in title else ""
        print(f"{title}: {len(names)}{listed}")
