"""The search for the least tolerances, on a stand-in for the checks."""

import random

import pytest

from gradconf.config.fields import Layer, resolve
from gradconf.config.stack import RunningTest
from gradconf.failure import failure
from gradconf.policy.gates import Gates
from gradconf.survey.findings import finding_of
from gradconf.survey.tolerances import values_to_keep
from gradconf.survey.trials import Survey


def kept(given, *conditions):
    """Survey one call for each condition, all under one scope."""
    test = RunningTest()
    for passes in conditions:

        def run(settings, checks, passes=passes):
            return {} if passes(settings) else {"backward_ad": ValueError()}

        settings = resolve((Layer(given, "a scope"),))
        with Survey(test, Gates(test, []), settings, Layer({}, "the call"), run):
            pass
    return {each.name: value for each, value in values_to_keep([test.ledger.surveyed]).items()}


@pytest.mark.parametrize("seed", range(20))
def test_the_least_power_of_ten_that_every_call_passes(seed):
    draw = random.Random(seed)
    needs = [10 ** draw.uniform(-8, -1) for _ in range(2)]
    least = kept({"atol": 0.3}, *(lambda now, n=need: now.atol >= n for need in needs))["atol"]
    assert least is None if max(needs) <= 1e-5 else least / 10 < max(needs) <= least


def test_a_tolerance_that_only_the_step_needs_goes_with_it_or_stays_with_it():
    def truncates(now):
        return now.atol >= now.eps

    given = {"eps": 1e-3, "atol": 0.1}
    assert kept(given, truncates) == {"eps": None, "atol": None}
    assert kept(given, truncates, lambda now: now.eps == 1e-3) == {"eps": 1e-3, "atol": 1e-3}


def test_an_infinite_tolerance_is_tightened():
    assert kept({"nondet_tol": float("inf")}, lambda now: now.nondet_tol > 3e-13) == {
        "nondet_tol": 1e-12
    }


def test_one_wrong_second_derivative_is_enough_for_a_test():
    test, tried = RunningTest(), []

    def run(settings, checks):
        tried.extend(checks)
        return {"second_order": failure("wrong_gradient", "off")} if len(checks) == 1 else {}

    for _ in range(3):
        with Survey(test, Gates(test, []), resolve(()), Layer({}, "the call"), run):
            pass
    assert (tried.count("second_order"), tried.count("noncontiguous")) == (1, 3)


def test_overrides_that_can_all_go_cost_one_more_run():
    tried = []
    kept({"atol": 0.1, "rtol": 0.1, "nondet_tol": 0.1}, lambda now: not tried.append(now.strict))
    assert tried.count(True) == 2


def test_one_rule_covers_every_way_to_be_vacuous():
    errors = [failure("vacuous", f"nothing was tested: {why}") for why in ("flat", "no elements")]
    for each in errors:
        each.check = "nonzero_grad"
    found = {finding_of("nonzero_grad", each, RunningTest(), True).match for each in errors}
    assert found == {"nothing was tested"}
