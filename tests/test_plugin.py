import itertools
import os
import sys
from pathlib import Path

import pytest
import torch

import gradconf

HEADER = """
    import pytest, unittest, gradconf
    from gradconf import current, gradcheck, settings, when
    from tests.functions import leaf, sine, sine_without_jvp, wrong_jvp
"""


@pytest.fixture
def suite(pytester, write, monkeypatch):
    """Run pytest on one test file, with a project table."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)

    def run(code, *options, table=None, apart=False):
        if table is not None:
            write("pyproject.toml", f"[tool.gradconf]\n{table}")
        write("test_it.py", HEADER + code)
        return (pytester.runpytest_subprocess if apart else pytester.runpytest)(*options)

    return run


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


def test_a_project_without_gradconf_sees_nothing(pytester, write):
    write("test_plain.py", "import sys\ndef test(): assert 'torch' not in sys.modules")
    result = pytester.runpytest_subprocess("--junitxml=out.xml", "-W", "error")
    result.assert_outcomes(passed=1)
    assert [line for line in result.outlines if "gradconf" in line and "plugins" not in line] in (
        [],
        [line for line in result.outlines if "rootdir" in line or "xml" in line],
    )
    assert "<propert" not in Path("out.xml").read_text()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("strikt = true", "Did you mean 'strict'"),
        ("atol = 'x'", "atol='x'"),
        ("[[tool.gradconf.broken]]", "no reason"),
    ],
)
def test_a_bad_table_stops_the_run(suite, table, words):
    result = suite("", table=table)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "pyproject.toml" in result.stderr.str() and words in result.stderr.str()


def test_a_table_with_a_byte_order_mark_and_crlf(tmp_path):
    from gradconf.config.project import find_project

    (tmp_path / "pyproject.toml").write_bytes(b"\xef\xbb\xbf[tool.gradconf]\r\nstrict = true\r\n")
    assert find_project(tmp_path).layers[0].values == {"strict": True}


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


@pytest.mark.parametrize("only", ["all", "forward_ad", "backward_ad,batched_grad", "func"])
@pytest.mark.parametrize("tier", ["fast", "slow", "all"])
@pytest.mark.parametrize("way", ["options", "variables"])
def test_every_combination_of_tier_and_selection(suite, monkeypatch, way, tier, only):
    code = """
    def test_fast(): gradcheck(wrong_jvp, leaf(2))
    @gradconf.slow
    def test_slow(): gradcheck(wrong_jvp, leaf(2))
    class TestIt(gradconf.GradTestCase):
        def test_fast(self): gradcheck(wrong_jvp, leaf(2))
        @gradconf.slow
        def test_slow(self): gradcheck(wrong_jvp, leaf(2))
    """
    options = [f"--gradconf-tier={tier}", f"--gradconf-only={only}"] * (way == "options")
    monkeypatch.setenv("GRADCONF_TIER", "slow" if options else tier)
    monkeypatch.setenv("GRADCONF_ONLY", "compile" if options else only)
    ran = 0 if only == "func" else 4 if tier == "all" else 2
    verdict = "failed" if only in ("all", "forward_ad") else "passed"
    result = suite(code, "-rs", *options, table="strict = true")
    result.assert_outcomes(**{verdict: ran}, skipped=4 - ran)
    assert ("GRADCONF_TIER=" in result.stdout.str()) == (tier != "all")
    assert os.environ["GRADCONF_TIER"] == ("slow" if options else tier)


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


REPORTED = """
    @gradconf.broken("forward_ad", reason="nobody wrote the jvp")
    def test_known(): gradcheck(sine_without_jvp, leaf(2))
    @gradconf.crashes("forward_ad", reason="segfault")
    def test_crash(): gradcheck(sine, leaf(2))
    @gradconf.disable("forward_ad")
    def test_off(): gradcheck(sine, leaf(2))
    def test_wrong(): gradcheck(wrong_jvp, leaf(2))
    def test_right(): gradcheck(sine, leaf(2)); gradcheck(sine, leaf(3))
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_the_summary_and_junit_give_the_same_facts(suite, workers):
    options = (f"-n{workers}", "--junitxml=out.xml")
    result = suite(REPORTED, *options, table="strict = true", apart=workers > 0)
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.re_match_lines(
        [
            r"check +passed +failed +disabled +broken +crashing",
            r"forward_ad +2 +1 +1 +1 +1 +0$",
            r"  forward_ad broken: nobody wrote the jvp \(1 test\)",
            r"  forward_ad crashes: segfault",
            r"slowest checks:",
        ]
    )
    xml = Path("out.xml").read_text()
    assert 'name="gradconf.forward_ad.passed" value="2"' in xml and "nobody wrote the jvp" in xml


OLD_SUITE = """
    import torch, conftest
    from torch.autograd import gradcheck as first, gradgradcheck
    from torch.autograd.gradcheck import gradcheck as second
    from tests.functions import custom

    @pytest.mark.parametrize("n", range(4))
    def test_spellings(n):
        [first, second, torch.autograd.gradcheck, conftest.early][n](sine_without_jvp, leaf(3))
    def test_second_order(): gradgradcheck(torch.sin, leaf(3), fast_mode=True)
    @pytest.mark.parametrize("label", ['a"b\\\\c[0]*'])
    def test_bug(label): first(wrong_jvp, leaf(3))
    def test_right(): first(sine, leaf(3))
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_adopt_survey_and_paste(suite, write, workers):
    write("conftest.py", "from torch.autograd import gradcheck as early")
    original = sys.modules["torch.autograd.gradcheck"].gradcheck

    def run(*options, table=""):
        return suite(OLD_SUITE, f"-n{workers}", *options, table=table, apart=workers > 0)

    if not workers:
        run(table="strict = true").assert_outcomes(passed=7)
        run("--gradconf-adopt", table="strict = true").assert_outcomes(passed=2, failed=5)
    survey = run("--gradconf-adopt", "--gradconf-survey")
    survey.assert_outcomes(passed=7)
    survey.stdout.re_match_lines(
        [r"forward_ad +wrong_gradient +1 ", r"forward_ad +unsupported +4 +NoJvp"]
    )
    rules = "\n".join(survey.outlines[survey.outlines.index("[[tool.gradconf.broken]]") : -1])
    stale = '\n[[tool.gradconf.broken]]\nchecks = ["batched_grad"]\nreason = "long fixed"'
    strict = run(table=f"strict = true\nadopt = true\n{rules}{stale}")
    strict.assert_outcomes(passed=7)
    strict.stdout.fnmatch_lines(
        ["stale broken*", "  batched_grad: long fixed", "slow*"], consecutive=True
    )
    assert torch.autograd.gradcheck is original  # noqa: GC001


def test_a_crashes_rule_covers_only_its_tests(suite):
    code = """
    def test_one(): gradcheck(wrong_jvp, leaf(2))
    def test_two(): gradcheck(wrong_jvp, leaf(2))
    """
    rule = '[[tool.gradconf.crashes]]\nchecks = ["forward_ad"]\nreason = "r"\ntests = "*::test_one"'
    suite(code, table=f"strict = true\n{rule}").assert_outcomes(passed=1, failed=1)


APPROVALS = """
    approvers = ["maintainer"]
    [limits]
    nondet_tol = 1e-12
    [[approval]]
    test = "test_it.py::TestIt::test_svd*"
    atol = 1e-4
    reason = "close singular values"
    approved_by = "maintainer"
    [[approval]]
    test = "test_it.py::test_sizes[1]"
    rtol = 1e-2
    reason = "small"
    approved_by = "maintainer"
    [[approval]]
    test = "test_gone.py"
    eps = 1e-4
    reason = "old"
    approved_by = "maintainer"
"""


def test_the_policy_judges_resolved_values_under_both_runners(suite, write, pytester):
    write("approvals.toml", APPROVALS)
    code = """
    import torch
    class TestIt(gradconf.GradTestCase):
        def test_svd_approved(self): gradcheck(sine, leaf(2), atol=1e-4)
        def test_tighter(self): gradcheck(sine, leaf(2), atol=1e-7, eps=1e-6, nondet_tol=1e-12)
        def test_float32(self): gradcheck(sine, leaf(2, dtype=torch.float32))
        def test_svd_past_the_bound(self): gradcheck(sine, leaf(2), atol=2e-4)
        @gradconf.broken("backward_ad", reason="hides nothing")
        @settings(eps=1e-7)
        def test_scope(self): gradcheck(sine, leaf(2), raise_exception=False)

    @pytest.mark.parametrize("n", [1, 2])
    def test_sizes(n): gradcheck(sine, leaf(n), **{"rtol": 1e-2})
    """
    result = suite(code, table='approvals = "approvals.toml"')
    result.assert_outcomes(passed=4, failed=3)
    result.stdout.fnmatch_lines(
        ["*PolicyError*", '*test = "test_it.py::test_sizes[[]2]"', "*rtol = 0.01"]
    )
    result.stdout.fnmatch_lines(["unused approvals:", "  test_gone.py*", "slow*"], consecutive=True)
    plain = pytester.run(sys.executable, "-m", "unittest")
    plain.stderr.fnmatch_lines(["*PolicyError: eps=1e-07*", "FAILED (errors=2)"])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [('reason = "old"', "", "no reason"), ('["maintainer"]', '["other"]', "not in approvers")],
)
def test_bad_approvals(write, old, new, words):
    from gradconf.policy.approvals import load_policy

    with pytest.raises(gradconf.ConfigError, match=words):
        load_policy(write("approvals.toml", APPROVALS.replace(old, new)))
