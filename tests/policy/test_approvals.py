import sys

import pytest

import gradconf
from gradconf.policy.approvals import load_policy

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
    with pytest.raises(gradconf.ConfigError, match=words):
        load_policy(write("approvals.toml", APPROVALS.replace(old, new)))


def test_the_entry_to_paste_approves_no_other_test(suite, write):
    code = """
    @pytest.mark.parametrize("operator", ["**", "+"])
    def test_op(operator): gradcheck(sine, leaf(2), atol=1e-2)
    """
    write("a.toml", 'approvers = ["m"]')
    refusal = suite(code, table='approvals = "a.toml"')
    line = next(each for each in refusal.outlines if 'test = "' in each).removeprefix("E")
    entry = f'[[approval]]\n{line}\natol = 1e-2\nreason = "r"\napproved_by = "m"'
    write("a.toml", f'approvers = ["m"]\n{entry}')
    result = suite(code)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED test_it.py::test_op[[]+]*"])
