"""Pytest's JUnit XML shows a skipped subtest as a skip of its test, so a property says it ran."""

import pytest

from gradconf.policy import properties


class Subtests:
    def __init__(self) -> None:
        self._passed: dict[str, bool] = {}  # whether the last call did, in tests with a skipped one

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and (report.skipped or report.nodeid in self._passed):
            self._passed[report.nodeid] = report.passed
        elif report.when == "teardown" and self._passed.pop(report.nodeid, False):
            report.user_properties.append((properties.RAN_DESPITE_SKIP, 1))
