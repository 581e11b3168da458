"""The mixin and the decorators under plain unittest."""

import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradconf
from gradconf import GradTestCase, GradTestMixin, broken, current, gradcheck, settings, when
from tests.functions import leaf, sine, sine_without_jvp


def run(case):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    assert not current().strict and current().atol == 1e-5
    return result


def passes(case):
    result = run(case)
    assert not result.failures + result.errors + result.skipped
    return result.testsRun


def leak():
    settings(atol=1e-9).__enter__()


@pytest.mark.parametrize(
    "bases",
    [
        (GradTestCase,),
        (unittest.TestCase, GradTestMixin),
        (GradTestMixin, unittest.IsolatedAsyncioTestCase),
    ],
)
def test_tests_and_their_threads_are_strict_and_leak_nothing(bases):
    @settings(rtol=0.0, max_jacobian_entries=5)
    class Case(*bases):
        def setUp(self):  # without super()
            assert current().strict and current().atol == 1e-5
            self.addCleanup(leak)

        @settings(max_jacobian_entries=7)
        def test_a(self):
            with ThreadPoolExecutor() as pool:
                seen = pool.submit(current).result()
            assert (seen.strict, seen.rtol, seen.max_jacobian_entries) == (True, 0, 7)
            leak()

        def test_b(self):
            assert current().max_jacobian_entries == 5

    assert passes(Case) == 2
    Case("test_a").debug()
    assert current().atol == 1e-5


def test_async_tests_see_their_decorators():
    class Case(GradTestMixin, unittest.IsolatedAsyncioTestCase):
        @gradconf.disable("forward_ad")
        async def test(self):
            assert current().strict and gradcheck(sine_without_jvp, leaf(2))
            leak()

    assert passes(Case) == 1


@pytest.mark.parametrize("stage", ["setUp", "tearDown"])
@pytest.mark.parametrize("error", [KeyError, unittest.SkipTest])
def test_settings_are_restored_when_a_stage_raises(stage, error):
    def misbehave(self):
        getattr(GradTestCase, stage)(self)
        leak()
        raise error("here")

    result = run(type("Case", (GradTestCase,), {stage: misbehave, "test": lambda self: None}))
    assert len(result.errors + result.skipped) == 1


def test_set_up_snapshots_and_tear_down_restores_when_called_by_hand():
    case = GradTestCase()
    case.setUp()
    leak()
    assert current().strict
    case.tearDown()
    assert (current().strict, current().atol) == (False, 1e-5)


def test_tests_in_concurrent_threads_keep_their_own():
    barrier = threading.Barrier(3)

    def outcome(count):
        @settings(max_jacobian_entries=count)
        class Case(GradTestCase):
            def test(self):
                barrier.wait()
                seen = current().max_jacobian_entries
                barrier.wait()
                assert seen == count

        return Case("test").run().wasSuccessful()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(outcome, range(3)))


def test_broken_must_fail_and_name_a_check_that_is_on():
    class Case(GradTestCase):
        @broken("forward_ad", reason="no jvp")
        def test_known(self):
            gradcheck(sine_without_jvp, leaf(2))

        @broken("forward_ad", reason="no jvp")
        def test_fixed(self):
            gradcheck(sine, leaf(2))

    [(test, text)] = run(Case).failures
    assert "test_fixed" in test.id() and "remove the marker" in text


@pytest.mark.parametrize(("tier", "ran"), [("", "f"), ("SLOW", "sw"), ("all", "fsw")])
def test_tiers(monkeypatch, tier, ran):
    monkeypatch.setenv("GRADCONF_TIER", tier)
    seen = []

    class Case(GradTestCase):
        def test_fast(self):
            seen.append("f")

        @gradconf.slow
        def test_slow(self):
            seen.append("s")

        @when(True, gradconf.slow)
        def test_when(self):
            seen.append("w")

    skipped = run(Case).skipped
    assert "".join(seen) == ran and len(skipped) == 3 - len(ran)
    assert all("GRADCONF_TIER=" in reason for _, reason in skipped)


def test_a_test_with_nothing_to_check_is_a_skip(monkeypatch):
    monkeypatch.setenv("GRADCONF_ONLY", "forward_ad")

    class Case(GradTestCase):
        def test_idle(self):
            gradcheck(sine, leaf(2), check_forward_ad=False)

        def test_later_call_has_work(self):
            self.test_idle()
            gradcheck(sine, leaf(2))

    [(test, reason)] = run(Case).skipped
    assert "test_idle" in test.id() and "GRADCONF_ONLY" in reason


TORCH_SUITE = """
    import unittest, torch, gradconf
    from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
    from torch.testing._internal.common_utils import TestCase, parametrize

    @gradconf.settings(rtol=0.0)
    class TestOps(gradconf.GradTestMixin, TestCase):
        @gradconf.when(lambda dtype: dtype.is_complex, gradconf.disable("forward_ad"))
        @dtypes(torch.float64, torch.complex128)
        def test_scope(self, device, dtype):
            now = gradconf.current()
            assert (now.strict, now.rtol, now.check_forward_ad) == (True, 0, not dtype.is_complex)

        @parametrize("size", [3, 2, 1, 4])
        @gradconf.when(lambda size: size == 2, unittest.skip("two"))
        @gradconf.when(lambda size, device: size == 3, unittest.expectedFailure)
        @gradconf.when(lambda size: size == 4, gradconf.slow)
        def test_size(self, device, size):
            assert size == 1

    instantiate_device_type_tests(TestOps, globals(), only_for="cpu")
"""


@gradconf.slow
def test_torchs_own_test_case_under_both_runners(pytester, write):
    write("test_ops.py", TORCH_SUITE)
    pytester.runpytest_subprocess().assert_outcomes(passed=3, skipped=2, xfailed=1)
    result = pytester.run(sys.executable, "-m", "unittest")
    result.stderr.fnmatch_lines(["Ran 6 tests*", "OK (skipped=2, expected failures=1)"])
