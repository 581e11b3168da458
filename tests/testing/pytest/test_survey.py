import sys

import pytest
import torch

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
