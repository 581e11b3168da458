from pathlib import Path

import pytest

from gradconf.cli.main import main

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
    assert "test_never: too slow for this job | a fast test" in line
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


@pytest.mark.parametrize("content", [None, "", "<testsuites><testsuite>", "<html/>"])
def test_an_unusable_file_is_named_on_standard_error(write, capsys, content):
    if content is not None:
        write("job.xml", content)
    assert main(["audit", "job.xml"]) == 2
    out, err = capsys.readouterr()
    assert "job.xml" in err and not out
