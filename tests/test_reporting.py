import pytest
import torch

import gradconf
from gradconf import report
from tests.functions import counting, custom, leaf, sine, sine_without_jvp, wrong_sine


def outcomes(found):
    return {row.check: row.outcome for row in found}


def test_it_goes_on_after_a_failure_with_a_row_for_each_check():
    with gradconf.settings(strict=True, check_batched_forward_grad=True):
        found = report(sine_without_jvp, leaf(3))
        assert [row.check for row in found] == gradconf.current().checks
    assert found["backward_ad"].outcome == found["noncontiguous"].outcome == "passed"
    assert found["forward_ad"].outcome == found["forward_ad"].error.cause == "unsupported"
    assert found["batched_forward_grad"][1:3] == ("skipped", "needs forward_ad")
    assert found["parameters"][1:3] == ("skipped", "no parameters")
    assert not found.passed and not found and "forward_ad" in found


def test_rows_say_how_and_at_what_cost():
    function = counting(sine)
    found = report(function, leaf(300), check_second_order=True, check_noncontiguous=True)
    assert found and found["backward_ad"].route == "probes"
    assert sum(row.evaluations for row in found) == function.calls
    assert all(row.seconds > 0 for row in found)


def test_it_prints_as_a_table_and_then_the_messages():
    found = report(lambda x: wrong_sine(2 * x), leaf(3))
    heading, first, *_ = str(found).splitlines()
    assert heading.split()[:2] == ["check", "outcome"]
    assert first.split()[:2] == ["backward_ad", "wrong_gradient"]
    assert str(found[0].error) in str(found) and "WrongSine" in found[0].error.culprit


def test_an_error_of_a_check_is_a_row_and_one_of_the_call_is_raised():
    broken = custom(torch.sin, lambda x, g: {}["missing"])
    assert outcomes(report(broken, leaf(2)))["backward_ad"] == "error"
    with pytest.raises(ValueError, match="require gradient"):
        report(sine, leaf(2).detach())
    with pytest.raises(gradconf.ConfigError, match="check_forward_ad"):
        report(sine, leaf(2), **{"check_" + "forward": True})


def test_keywords_reach_the_function():
    assert report(torch.add, (leaf(2),), kwargs={"other": leaf(2, seed=1), "alpha": 2})


def test_a_crashing_check_does_not_run_and_the_policy_holds():
    with gradconf.crashes("undefined_grad", reason="it would end the process"):
        assert outcomes(report(sine, leaf(2)))["undefined_grad"] == "skipped"
    with pytest.raises(gradconf.PolicyError):
        report(sine, leaf(2), **dict.fromkeys(["atol"], 1.0))


@pytest.mark.parametrize("name", ["grad_outputs", "check_fwd_over_rev", "settings"])
def test_it_refuses_the_keywords_that_gradcheck_refuses(name):
    for checker in (report, gradconf.gradcheck):
        with pytest.raises(gradconf.ConfigError, match=f"unknown setting '{name}'"):
            checker(sine, leaf(3), **{name: True})


def test_a_wider_version_that_passes_within_noise_is_reported_so():
    found = report(torch.tan, leaf(20_000, dtype=torch.float32))
    assert found["backward_ad"].route == "a wider dtype, within noise"
