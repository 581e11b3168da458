import itertools

import pytest


def test_sources_in_their_order(suite, monkeypatch):
    monkeypatch.setenv("GRADCONF_RTOL", "0.2")
    monkeypatch.setenv("GRADCONF_ATOL", "0.2")
    code = """
    from concurrent.futures import ThreadPoolExecutor
    pytestmark = pytest.mark.gradconf(masked=False, fast_mode=True)

    @settings(atol=0.3, nondet_tol=0.3)
    class TestOrder:
        @pytest.mark.gradconf(nondet_tol=0.4, masked=True)
        @settings(use_probes=False)
        def test(self):
            for now in (current(), ThreadPoolExecutor().submit(current).result()):
                assert (now.eps, now.rtol, now.atol, now.nondet_tol) == (0.1, 0.2, 0.3, 0.4)
                assert now.masked and now.fast_mode and not now.use_probes
                assert "pyproject.toml" in now.source("eps")
            settings(eps=0.5).__enter__()

    def test_restored():
        assert (current().eps, current().atol) == (0.1, 0.2)
    """
    result = suite(code, table="eps = 0.1\nrtol = 0.1")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["gradconf: eps=0.1, rtol=0.2, atol=0.2, tier=fast"])


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_a_fixtures_block_reaches_the_tests_that_request_it(suite, order):
    code = """
    @pytest.fixture(scope="session")
    def tight():
        with settings(atol=1e-9):
            yield

    def test_a(tight): assert current().atol == 1e-9
    def test_b(): assert current().atol == 1e-5
    def test_c(tight): assert current().atol == 1e-9
    """
    suite(code, *(f"test_it.py::test_{name}" for name in order)).assert_outcomes(passed=3)


def test_a_bad_marker_is_an_error_of_its_test(suite):
    code = """
    @pytest.mark.gradconf(fast=True)
    def test_bad(tmp_path): pass
    def test_good(tmp_path): pass
    """
    result = suite(code)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*ConfigError*marker on test_it.py::test_bad*fast_mode*"])


def test_the_mixin_under_pytest(suite):
    code = """
    @settings(rtol=0.0)
    class TestIt(gradconf.GradTestCase):
        @pytest.mark.gradconf(rtol=1e-4)
        def test_marker(self): assert current().strict and current().rtol == 1e-4
        def test_table(self): assert (current().atol, current().rtol) == (1e-7, 0)
        def test_wrong(self): gradcheck(wrong_jvp, leaf(2), rtol=1e-3)

    @gradconf.broken("forward_ad", reason="stale")
    class TestStale(gradconf.GradTestCase):
        def test(self): gradcheck(sine, leaf(2))
    """
    suite(code, table="atol = 1e-7").assert_outcomes(passed=2, failed=2)


def test_the_tier_outlasts_a_fixture_that_clears_the_variables(suite):
    code = """
    @pytest.fixture
    def clean(monkeypatch): monkeypatch.delenv("GRADCONF_TIER")
    @gradconf.slow
    def test(clean): pass
    """
    suite(code, "--gradconf-tier=slow").assert_outcomes(passed=1)


def test_when_with_pytests_parameters(suite):
    code = """
    @pytest.mark.parametrize("n", range(7))
    @when(lambda n: n == 1, pytest.mark.skip(reason="one"))
    @when(lambda n: n == 2, pytest.mark.xfail(reason="two"))
    @when(lambda n: n == 3, unittest.skip("three"))
    @when(lambda n: n == 4, unittest.expectedFailure)
    @when(lambda n: n == 5, gradconf.slow)
    @when(lambda n: n == 6, settings(max_jacobian_entries=6))
    def test(n):
        assert n == 0 or current().max_jacobian_entries == n

    @pytest.fixture
    def device(): return "cpu"

    @when(lambda device: device == "cpu", pytest.mark.xfail(reason="late"))
    def test_fixture(device): assert False

    @when(lambda dtype: True, gradconf.slow)
    def test_unknown_parameter(): pass
    """
    result = suite(code)
    result.assert_outcomes(passed=2, skipped=3, xfailed=3, failed=1)
    result.stdout.fnmatch_lines(["*ConfigError*takes dtype*"])


def test_a_crashes_rule_covers_only_its_tests(suite):
    code = """
    def test_one(): gradcheck(wrong_jvp, leaf(2))
    def test_two(): gradcheck(wrong_jvp, leaf(2))
    """
    rule = '[[tool.gradconf.crashes]]\nchecks = ["forward_ad"]\nreason = "r"\ntests = "*::test_one"'
    suite(code, table=f"strict = true\n{rule}").assert_outcomes(passed=1, failed=1)


def test_a_cached_fixture_that_is_requested_by_name_keeps_its_block(suite):
    code = """
    @pytest.fixture(scope="session")
    def tight():
        with settings(atol=1e-9):
            yield

    @pytest.fixture
    def inside(request):
        request.getfixturevalue("tight")
        return current().atol

    @pytest.mark.parametrize("n", range(2))
    def test_by_name(request, n):
        assert current().atol == 1e-5
        request.getfixturevalue("tight")
        assert current().atol == 1e-9
    def test_through_a_fixture(inside): assert inside == current().atol == 1e-9
    def test_without(): assert current().atol == 1e-5
    """
    suite(code).assert_outcomes(passed=4)


def test_a_test_that_is_the_first_to_use_gradconf_is_no_script(pytester, write):
    code = """
    def test_first():
        import gradconf
        gradconf.settings(atol=1e-9).__enter__()
    def test_second():
        import gradconf
        assert gradconf.current().atol == 1e-5
    """
    write("test_late.py", code)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


def test_a_group_of_xdist_is_no_part_of_the_id(pytester, write):
    code = """
    import pytest
    from gradconf.config.stack import running_test
    class TestIt:
        @pytest.mark.xdist_group("gpu")
        @pytest.mark.parametrize("host", ["a@b::c"])
        def test(self, host): assert running_test().test_id == "test_it.py::TestIt::test[a@b::c]"
    """
    write("test_it.py", code)
    pytester.runpytest_subprocess("-n1", "--dist=loadgroup").assert_outcomes(passed=1)


def test_a_skip_for_the_tier_is_reported_at_the_test(suite):
    result = suite("\n    @gradconf.slow\n    def test(): pass", "-rs")
    result.stdout.fnmatch_lines(["SKIPPED [[]1] test_it.py:*a slow test*"])
