import os
from pathlib import Path

import pytest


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


STRICT_ADOPTION = "[tool.gradconf]\nadopt = true\nstrict = true\n"
TORCHS_CALL = """
    from functools import partial
    from torch.autograd import gradcheck
    from tests.functions import leaf, wrong_jvp
    check = partial(gradcheck, atol=1e-6)
    def test(): check(wrong_jvp, leaf(2))
"""
DATA_OPTION = "def pytest_addoption(parser): parser.addoption('--data')"


@pytest.mark.parametrize("elsewhere", ["", "[tool.gradconf]\nnonsense = 1"])
def test_the_value_of_a_conftests_option_is_no_path(pytester, write, tmp_path, elsewhere):
    (tmp_path / "pyproject.toml").write_text(elsewhere)
    write("pyproject.toml", STRICT_ADOPTION)
    write("tests_/conftest.py", DATA_OPTION)
    write("tests_/test_it.py", TORCHS_CALL)
    result = pytester.runpytest("tests_", "--data", tmp_path)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["gradconf: strict=True, adopt, tier=fast"])


def test_nor_does_such_a_value_turn_adoption_on(pytester, write, tmp_path):
    (tmp_path / "pyproject.toml").write_text(STRICT_ADOPTION)
    write("pyproject.toml", "[tool.gradconf]\nstrict = true")
    write("tests_/conftest.py", DATA_OPTION)
    write("tests_/test_it.py", TORCHS_CALL)
    pytester.runpytest("tests_", "--data", tmp_path).assert_outcomes(passed=1)


@pytest.mark.parametrize("paths", ["['new']", "['n*w', 'old']", "[]"])
def test_a_subproject_adopts_for_its_own_tests(pytester, write, paths):
    write("pyproject.toml", f"[tool.pytest.ini_options]\ntestpaths = {paths}")
    write("new/pyproject.toml", STRICT_ADOPTION)
    write("new/test_new.py", TORCHS_CALL)
    write("old/pyproject.toml", "[tool.gradconf]\nstrict = true")
    write("old/test_old.py", TORCHS_CALL)
    result = pytester.runpytest()
    result.assert_outcomes(failed=1, passed=int(paths != "['new']"))
    result.stdout.fnmatch_lines(["FAILED new/test_new.py*"])


def test_options_when_a_conftest_loads_the_plugin(pytester, write, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write("conftest.py", "pytest_plugins = ['gradconf.testing.pytest.plugin']")
    write("pyproject.toml", "[tool.gradconf]\nstrict = true")
    write("test_it.py", TORCHS_CALL)
    pytester.runpytest("--gradconf-adopt").assert_outcomes(failed=1)
    pytester.runpytest("--gradconf-adopt", "--gradconf-only=mutation").assert_outcomes(passed=1)
    pytester.runpytest("--gradconf-tier=slow").assert_outcomes(skipped=1)


def test_adoption_leaves_the_import_of_torch_to_the_conftest(suite, write):
    conftest = """
    import os, sys
    assert "torch" not in sys.modules
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    """
    write("conftest.py", conftest)
    code = """
    import torch
    def test_threads(): assert torch.get_num_threads() == 1
    def test_adopted(): torch.autograd.gradcheck(wrong_jvp, leaf(2))
    def test_torch_as_the_engine(): torch.autograd.gradcheck(sine, leaf(2), use_probes=False)
    """
    result = suite(code, table="adopt = true\nstrict = true", apart=True)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["FAILED test_it.py::test_adopted*"])


@pytest.mark.parametrize("option", ["--help", "--markers", "--fixtures"])
def test_runs_without_tests(suite, option):
    assert suite("", option, table="adopt = true").ret == pytest.ExitCode.OK
