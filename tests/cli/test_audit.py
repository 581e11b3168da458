from pathlib import Path

import pytest

from gradconf.cli.main import main
from gradconf.policy import properties

SUITE = """
    import os, pytest, gradconf
    from tests.functions import leaf, sine

    @pytest.mark.skipif(os.environ["GRADCONF_TIER"] != "slow", reason="too slow for this job")
    def test_never(): pass
    @gradconf.slow
    def test_slow(): pass
    @pytest.mark.xfail
    def test_expected(): assert False
    class TestIt(gradconf.GradTestCase):
        def test_check(self): gradconf.gradcheck(sine, leaf(2))
    @pytest.mark.parametrize("name", ["a/b::c.py"])
    def test_dropped(name): pass
"""


@pytest.fixture
def job(pytester, write):
    write("suite/test_it.py", SUITE)

    def run(tier, *options):
        name = f"{len(list(Path().glob('*.xml')))}.xml"
        pytester.runpytest(f"--gradconf-tier={tier}", f"--junitxml={name}", *options)
        return name

    return run


def test_a_test_that_no_job_runs_is_named_with_its_reasons(job, write, capsys):
    jobs = [job("fast"), job("slow")]
    capsys.readouterr()
    assert main(["audit", *jobs]) == 1
    _, line = capsys.readouterr().out.splitlines()
    assert line.startswith("  suite/test_it.py::test_never: too slow for this job | a fast test")
    for pattern in ("suite/test_it.py::test_nev*", "*::test_never", "suite/", "suite/*.py"):
        write("pyproject.toml", f'[tool.gradconf]\naudit_allow = ["{pattern}"]')
        assert main(["audit", *jobs]) == 0


def test_expect_adds_tests_that_every_job_deselected(job, pytester, capsys):
    jobs = [job("all", "-k", "not dropped and not never")]
    listing = pytester.runpytest("--collect-only", "-q", "--gradconf-tier=all", "-k", "not never")
    Path("all.txt").write_text("\r\n".join(listing.outlines), encoding="utf-8-sig")
    assert main(["audit", *jobs]) == 0
    capsys.readouterr()
    assert main(["audit", *jobs, "--expect", "all.txt"]) == 1
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  suite/test_it.py::test_dropped[a/b::c.py]: deselected in every job"
    ]


def test_checks_that_no_job_selects(job, capsys):
    jobs = [job("all", "-k", "check", f"--gradconf-only={o}") for o in ("backward_ad", "mutation")]
    capsys.readouterr()
    assert main(["audit", *jobs]) == 1
    report = capsys.readouterr().out
    assert "  forward_ad:" in report and "  backward_ad:" not in report
    assert main(["audit", *jobs, job("all", "-k", "check")]) == 0


def test_a_file_skipped_whole_counts_until_a_job_collects_it(pytester, write):
    write("test_gpu.py", "import pytest\npytest.importorskip('the_driver')\ndef test(): pass")
    pytester.runpytest("--junitxml=a.xml")
    assert main(["audit", "a.xml"]) == 1
    write("the_driver.py", "")
    pytester.runpytest("--junitxml=b.xml")
    assert main(["audit", "a.xml", "b.xml"]) == 0


def test_stale_rules_and_unused_approvals(job, write, capsys):
    rule = '[[tool.gradconf.broken]]\nchecks = ["forward_ad"]\nreason = "fixed"'
    write("pyproject.toml", f'[tool.gradconf]\napprovals = "a.toml"\n{rule}')
    entry = '[[approval]]\ntest = "{}"\natol = 1.0\nreason = "r"\napproved_by = "m"\n'
    write("a.toml", 'approvers = ["m"]\n' + entry.format("gone.py") + entry.format("compare.py"))
    write("compare.py", "import torch\ndef helper(a): torch.allclose(a, a, atol=0.5)")
    jobs = [job("all", "-k", "check")]
    capsys.readouterr()
    assert main(["audit", *jobs]) == 1
    assert capsys.readouterr().out.splitlines()[1::2] == [
        "  forward_ad: fixed",
        "  gone.py (atol=1.0)",
    ]


DECLARED = '<?xml version="1.0" encoding="{}"?><testsuite/>'.format


@pytest.mark.parametrize(
    "content", [None, "", "<testsuites><testsuite>", "<html/>", *map(DECLARED, ("ANSI", "gbk"))]
)
def test_an_unusable_file_is_named_on_standard_error(write, capsys, content):
    if content is not None:
        write("job.xml", content)
    assert main(["audit", "job.xml"]) == 2
    out, err = capsys.readouterr()
    assert "job.xml" in err and not out


@pytest.fixture
def findings(capsys):
    """The audit's findings, without their headings."""

    def findings(*arguments):
        capsys.readouterr()
        status = main(["audit", *map(str, arguments)])
        lines = [line[2:] for line in capsys.readouterr().out.splitlines() if line[0] == " "]
        assert status == bool(lines)
        return lines

    return findings


def test_zero_tests_are_not_clean(pytester, write, findings):
    pytester.runpytest("--junitxml=none.xml")
    write("test_it.py", "import pytest\ndef test(): pytest.skip('no')")
    write("pyproject.toml", '[tool.gradconf]\naudit_allow = "test_it.py"')
    pytester.runpytest("--junitxml=skipped.xml")
    assert findings("none.xml") == ["none.xml"]
    assert "no test ran in any job" in findings("skipped.xml")


@pytest.mark.parametrize("options", [(), ("--junit-prefix=cpu",)])
def test_a_module_that_failed_to_import(pytester, write, findings, options):
    write("suite/test_good.py", "def test(): pass")
    write("suite/test_bad.py", "import missing\ndef test(): pass")
    pytester.runpytest("--junitxml=a.xml", "--continue-on-collection-errors", *options)
    assert findings("a.xml") == ["suite/test_bad.py"]
    pytester.runpytest("--junitxml=b.xml", "suite/test_good.py", *options)
    write("all.txt", str(pytester.runpytest("--collect-only", "-q").stdout))
    assert findings("b.xml", "--expect", "all.txt") == ["suite/test_bad.py"]


def test_a_test_whose_fixture_failed_did_not_run(pytester, write, findings):
    write("test_it.py", "def test_good(): pass\ndef test_bad(missing): pass")
    pytester.runpytest("--junitxml=a.xml")
    [line] = findings("a.xml")
    assert line.startswith("test_it.py::test_bad: failed on setup")


@pytest.mark.parametrize(
    "shape", ["{}<testcase name='t' classname='a'/>", "<testcase>{}</testcase>"]
)
def test_a_table_that_governed_no_check(write, findings, shape):
    def job(name, key, value):
        noted = f"<properties><property name='{key}' value='{value}'/></properties>"
        cases = shape.format(noted).replace("<testcase>", "<testcase name='t' classname='a'>")
        return write(name, f"<testsuite>{cases}</testsuite>").name

    idle = job("idle.xml", properties.UNGOVERNED, "Set adopt")
    assert findings(idle) == ["idle.xml: Set adopt"]
    assert findings(idle, job("off.xml", "gradconf.func.disabled", 1)) == ["idle.xml: Set adopt"]
    assert findings(idle, job("busy.xml", "gradconf.func.passed", 1)) == []


def test_a_table_without_adopt_over_torchs_checker(pytester, write, findings):
    source = """
    import torch
    from tests.functions import leaf, sine
    def test(): torch.autograd.gradcheck(sine, leaf(2))
    """
    write("test_it.py", source)
    write("pyproject.toml", "[tool.gradconf]\nstrict = true")
    pytester.runpytest("--junitxml=a.xml")
    [line] = findings("a.xml")
    assert "adopt = true" in line
    pytester.runpytest("--junitxml=b.xml", "--gradconf-adopt")
    assert findings("a.xml", "b.xml") == []


AWKWARD = """
    import pytest
    def test_runs(): "<Function in a docstring>::too"
    class suite:
        __test__ = True
        class TestInner:
            @pytest.mark.parametrize("op", ["**", "+", "a.b/c.py::<d> (e)"])
            def test_op(self, op): pytest.skip("no")
"""
INNER = "v1.2/Ops/test_it.py::suite::TestInner::test_op"


@pytest.mark.parametrize("options", [(), ("--junit-prefix=py3.11",), ("--rootdir=v1.2",)])
def test_each_printed_id_is_a_pattern_for_that_test_alone(pytester, write, findings, options):
    write("v1.2/Ops/test_it.py", AWKWARD)
    write("lib/py3.py", "")
    write("pyproject.toml", "")
    pytester.runpytest("--junitxml=a.xml", "v1.2", *options)
    lines = findings("a.xml")
    assert lines == [
        f"literal:{INNER}[**]: no",
        f"{INNER}[+]: no",
        f"{INNER}[a.b/c.py::<d> (e)]: no",
    ]
    for line in lines:
        write("pyproject.toml", f"[tool.gradconf]\naudit_allow = '{line.removesuffix(': no')}'")
        assert findings("a.xml") == [other for other in lines if other != line]


def test_jobs_with_their_own_prefixes(job, pytester, write, findings):
    write("suite/test_gpu.py", "import pytest\npytest.importorskip('driver')\ndef test(): pass")
    jobs = [job("fast", "--junit-prefix=cpu")]
    write("suite/driver.py", "")
    write("all.txt", str(pytester.runpytest("--co", "-q", "--gradconf-tier=all").stdout))
    jobs += [job("slow", "--junit-prefix=suite"), job("all", "-k", "gpu")]
    [line] = findings(*jobs, "--expect", "all.txt")
    assert line.startswith("suite/test_it.py::test_never: ")


def test_files_of_one_name_stay_apart(pytester, write, findings):
    write("a/test_it.py", "def test(): pass")
    write("b/test_it.py", "import pytest\ndef test(): pytest.skip('no')")
    for folder in "ab":
        pytester.runpytest(folder, f"--junitxml={folder}.xml", "--junit-prefix=cpu")
    assert findings("a.xml", "b.xml") == ["b/test_it.py::test: no"]


def test_xdist_groups_are_no_part_of_an_id(write, findings):
    cases = '<testcase classname="a" name="t[x@y]@gpu"/><testcase classname="a" name="u@gpu"/>'
    write("job.xml", f"<testsuite>{cases}</testsuite>")
    write("all.txt", "a.py::t[x@y]\na.py::u")
    assert findings("job.xml", "--expect", "all.txt") == []


@pytest.mark.parametrize("addopts", ["", "-v", "-vv"])
def test_listings_in_colour_and_with_more_verbosity(
    pytester, write, monkeypatch, findings, addopts
):
    write("v1.2/Ops/test_it.py", AWKWARD + "    import warnings; warnings.warn('a.py::b')")
    write("pyproject.toml", f"[tool.pytest.ini_options]\naddopts = '{addopts}'")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("PY_COLORS", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)
    pytester.runpytest("--junitxml=a.xml", "-k", "runs")
    assert "\x1b[" in write("all.txt", str(pytester.runpytest("--co", "-q").stdout)).read_text()
    assert findings("a.xml", "--expect", "all.txt") == [
        f"{test}: deselected in every job"
        for test in (f"literal:{INNER}[**]", f"{INNER}[+]", f"{INNER}[a.b/c.py::<d> (e)]")
    ]


def test_a_skipped_subtest_does_not_hide_that_its_test_ran(pytester, write, findings):
    source = """
    import unittest, gradconf
    from tests.functions import leaf, sine
    class TestIt(unittest.TestCase):
        def test_devices(self):
            for device in ("cuda", "cpu"):
                with self.subTest(device):
                    if device == "cuda": self.skipTest("no device")
                    gradconf.gradcheck(sine, leaf(2))
        def test_skipped(self): self.skipTest("never")
    """
    write("test_it.py", source)
    pytester.runpytest("--junitxml=a.xml")
    assert findings("a.xml") == ["test_it.py::TestIt::test_skipped: never"]


def test_what_unittest_xml_reporting_writes(write, findings):
    for name in ("it", "mod", "skip", "bad"):
        write(f"suite/test_{name}.py", "")
    assert findings(Path(__file__).with_name("xmlrunner.xml")) == [
        "suite/test_bad.py",
        "suite/test_it.py::TestCls: cls",
        "suite/test_it.py::TestErr: failed on setup",
        "suite/test_it.py::TestIt::test_body: body",
        "suite/test_it.py::TestIt::test_deco: deco",
        "suite/test_mod.py: m",
        "suite/test_skip.py: mod",
    ]


def test_a_unittest_file_that_ran_as_a_script(write, findings):
    write("suite/test_it.py", "")
    case = r'<testcase classname="TestIt" name="test" timestamp="0" file="suite\test_it.py"/>'
    write("job.xml", f"<testsuite>{case}</testsuite>")
    write("all.txt", "suite/test_it.py::TestIt::test")
    assert findings("job.xml", "--expect", "all.txt") == []
