import tomllib

from tests.survey.printed import section

APPROVALS = "gradconf survey: for the approvals file"
FUNCTIONS = """
    import torch
    from tests.functions import custom
    def off_by(error):
        slope = 1 + error
        return custom(torch.clone, lambda x, g: g * slope, lambda x, t: t * slope)
"""
LOOSE = """
    def helper(func, **options): gradcheck(func, leaf(2), **options)
    def test_needless():
        helper(sine, atol=0.5, eps=1e-4)
    @pytest.mark.parametrize("error", [0, 0.005])
    def test_shared(error): helper(off_by(error), rtol=0.5)
    @settings(rtol=0.05)
    def test_needed(): helper(off_by(0.03))
    @pytest.mark.gradconf(nondet_tol=1e-3)
    def test_tighter(): helper(sine, atol=1e-8)
    def test_failing(): assert not gradcheck(off_by(3), leaf(2), atol=0.2, raise_exception=False)
"""


def test_overrides_go_or_are_tightened_and_the_rest_get_approvals(suite, write):
    survey = suite(FUNCTIONS + LOOSE, "--gradconf-survey")
    survey.assert_outcomes(passed=6)
    assert section(survey, "gradconf survey: tolerances").splitlines() == [
        "Remove these overrides, since every call passes without them (3):",
        "  test_it.py:13: atol=0.5",
        "  test_it.py:13: eps=0.0001",
        "  the gradconf marker on test_it.py::test_tighter, line 18: nondet_tol=0.001",
        "These are needed as they are (2):",
        "  settings() at test_it.py:16: rtol=0.05",
        "  test_it.py:20: atol=0.2",
        "Tighten these to the least value that passes (1):",
        "  test_it.py:15: rtol=0.5 -> 0.01",
    ]
    unsigned = section(survey, APPROVALS)
    blank = {"reason": "", "approved_by": ""}
    assert tomllib.loads(unsigned)["approval"] == [
        {"test": "test_it.py::test_failing", "atol": 0.2, **blank},
        {"test": "test_it.py::test_needed", "rtol": 0.05, **blank},
        {"test": "test_it.py::test_shared", "rtol": 0.01, **blank},
    ]
    write("a.toml", unsigned.replace('""', '"m"').replace("[]", '["m"]'))
    table = 'strict = true\napprovals = "a.toml"'
    suite(FUNCTIONS + LOOSE, table=table).assert_outcomes(passed=2, failed=4)
    again = suite(FUNCTIONS + LOOSE, "--gradconf-survey")
    again.assert_outcomes(passed=6)
    assert tomllib.loads(section(again, APPROVALS)) == {}
    edited = LOOSE.replace(", atol=0.5, eps=1e-4", "").replace("rtol=0.5", "rtol=0.01")
    suite(FUNCTIONS + edited.replace("nondet_tol=1e-3", "")).assert_outcomes(passed=6)


def test_an_override_that_goes_may_uncover_one_that_stays(suite):
    code = """
    def test_hides(): gradcheck(sine, leaf(2), rtol=0.5)
    def test_needs(): gradcheck(off_by(0.005), leaf(2))
    """
    survey = suite(FUNCTIONS + code, "--gradconf-survey", table="rtol = 0.1")
    survey.stdout.fnmatch_lines(
        ["*test_it.py:11: rtol=0.5", "*in pyproject.toml: rtol=0.1 -> 0.01"]
    )
    entries = tomllib.loads(section(survey, APPROVALS))["approval"]
    assert [(each["test"][17:], each["rtol"]) for each in entries] == [
        ("hides", 0.01),
        ("needs", 0.01),
    ]


def test_the_projects_own_limits_count(suite, write):
    write("a.toml", "approvers = []\n[limits]\nrtol = 0.02")
    code = """
    def test_within(): gradcheck(off_by(0.005), leaf(2), rtol=0.02)
    def test_beyond(): gradcheck(off_by(0.005), leaf(2), rtol=0.5)
    """
    survey = suite(FUNCTIONS + code, "--gradconf-survey", table='approvals = "a.toml"')
    assert section(survey, "gradconf survey: tolerances").splitlines()[1:] == [
        "  test_it.py:12: rtol=0.5 -> 0.02"
    ]
    assert tomllib.loads(section(survey, APPROVALS)) == {}
