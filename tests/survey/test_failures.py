import re
import tomllib

import pytest

from gradconf.config.stack import RunningTest
from gradconf.survey.findings import finding_of
from tests.survey.printed import section

TABLE = "gradconf survey: for pyproject.toml"
OLD_SUITE = """
    import torch, conftest
    from torch.autograd import gradcheck as first, gradgradcheck
    from torch.autograd.gradcheck import gradcheck as second
    from tests.functions import custom

    @pytest.mark.parametrize("n", range(4))
    def test_spellings(n):
        [first, second, torch.autograd.gradcheck, conftest.early][n](sine_without_jvp, leaf(3))
    def test_second_order(): gradgradcheck(torch.sin, leaf(3), fast_mode=True)
    @pytest.mark.parametrize("label", ['a"b\\\\c[0]*', 'a"b\\\\c[0]+'])
    def test_some(label): first(wrong_jvp if "*" in label else sine, leaf(3))
    @pytest.mark.parametrize("n", [2, 3])
    def test_all(n): first(lambda x: x.view(-1), leaf(n, n))
    def test_right(): first(sine, leaf(3))
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_what_the_survey_prints_makes_a_strict_run_pass(suite, write, workers):
    write("conftest.py", "from torch.autograd import gradcheck as early")

    def run(*options):
        return suite(OLD_SUITE, f"-n{workers}", *options, apart=workers > 0)

    survey = run("--gradconf-adopt", "--gradconf-survey")
    survey.assert_outcomes(passed=10)
    survey.stdout.re_match_lines(
        [
            r"forward_ad +wrong_gradient +1 test",
            r"  wrong gradient of output",
            r"noncontiguous +unsupported +2 tests",
            r"  RuntimeError: view size",
            r"  at test_it.py:17$",
            r"forward_ad +unsupported +4 tests",
        ]
    )
    table = section(survey, TABLE)
    assert [rule.get("tests") for rule in tomllib.loads(table)["tool"]["gradconf"]["broken"]] == [
        ['literal:test_it.py::test_some[a"b\\\\c[0]*]'],
        ["test_it.py::test_all"],
        None,
    ]
    if workers:
        return
    write("pyproject.toml", table.partition("\n[[")[0])
    run().assert_outcomes(passed=3, failed=7)
    write("pyproject.toml", table)
    strict = run("--gradconf-survey")
    strict.assert_outcomes(passed=10)
    strict.stdout.no_fnmatch_line("stale*")
    assert tomllib.loads(section(strict, TABLE)) == {}


def test_a_wrong_second_derivative_comes_first_and_gets_no_rule(suite):
    code = """
    import torch
    from tests.functions import custom
    def test(): gradcheck(custom(torch.sin, lambda x, g: g * x.detach().cos()), leaf(3))
    """
    survey = suite(code, "--gradconf-survey", table="atol = 1e-6")
    assert re.match("second_order +wrong_gradient", section(survey, "gradconf survey"))
    table = section(survey, TABLE)
    assert "second_order" not in table and "existing [tool.gradconf]:\nstrict = true\n" in table


def test_a_suite_that_is_strict_already_gets_rules_for_what_fails_unexpectedly(suite, write):
    code = """
    def test_fails(): gradcheck(lambda x: wrong_jvp(x).view(-1), leaf(2, 2))
    def test_expects(): assert not gradcheck(wrong_jvp, leaf(2), raise_exception=False)
    @pytest.mark.xfail(strict=True)
    def test_marked(): gradcheck(wrong_jvp, leaf(2))
    """
    survey = suite(code, "--gradconf-survey", table="strict = true")
    survey.assert_outcomes(passed=1, failed=1, xfailed=1)
    suite(code, table=f"strict = true\n{section(survey, TABLE)}").assert_outcomes(2, xfailed=1)


def test_errors_are_grouped_by_their_message_and_hide_no_other_failure(suite, write):
    code = """
    from torch.autograd.forward_ad import unpack_dual
    def picky(text):
        def func(x):
            if unpack_dual(x).tangent is not None:
                raise KeyError(text)
            return x.sin()
        return func
    @pytest.mark.parametrize("text", ["no row 1", "no row 22", "no column"])
    def test(text): gradcheck(picky(text), leaf(3))
    """
    survey = suite(code, "--gradconf-survey")
    survey.stdout.re_match_lines(
        ["forward_ad +error +2 tests", "  KeyError: 'no row 1'", "  at test_it.py:9"],
        consecutive=True,
    )
    write("pyproject.toml", section(survey, TABLE))
    suite(code).assert_outcomes(passed=3)
    suite(code.replace("picky(text), leaf", "wrong_jvp, leaf")).assert_outcomes(failed=3)


@pytest.mark.parametrize(
    ("message", "alike", "other"),
    [
        ("size [2, 3] at 0x7f3a is (bad)*", "size [7] at 0x1 is (bad)*", "size [7] at 0x1 is bad"),
        ("\n float32 is off by -1.5e-07\nmore", "float32 is off by nan", "float64 is off by 1"),
        ("a\\ b " + "x 1 " * 500, "a\\ b " + "x 2 " * 500, "a b x 1"),
        ("42", "42", "43"),
        ("", " ", "anything"),
    ],
)
def test_a_match_covers_its_kind_of_message_only(message, alike, other):
    match = finding_of("func", ValueError(message), RunningTest(), needs_rule=True).match
    assert [bool(re.search(match, text)) for text in (message, alike, other)] == [True, True, False]


def test_a_survey_that_meets_no_check_names_adoption(suite):
    suite("\n    def test(): pass", "--gradconf-survey").stdout.fnmatch_lines(
        ["*--gradconf-adopt*"]
    )


def test_nothing_runs_into_the_table_of_a_quiet_run(suite, write):
    write("conftest.py", "")
    survey = suite(OLD_SUITE, "-q", "--gradconf-adopt", "--gradconf-survey", "-k", "right")
    assert tomllib.loads(section(survey, TABLE))["tool"]["gradconf"]["strict"]
