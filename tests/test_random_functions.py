"""A short differential test. `python -m tests.benchmarks differential` is the long one."""

import pytest

import gradconf
from tests.random_functions import Case, tally


@gradconf.slow
def test_no_fault_passes_and_no_right_gradient_is_accused():
    counts, misjudged = tally(range(200))
    assert misjudged == []
    assert counts["faults beyond twice the tolerance"] > 50 and counts["float32 faults"] > 20
    assert counts["right: pass"] > 180


@pytest.mark.parametrize("seed", [10829, 301076, 310796])
def test_a_fault_in_a_nearly_constant_float32_function_does_not_pass(seed):
    assert Case.draw(seed).verdict(faulty=True) != "pass"


@pytest.mark.parametrize(
    "seed",
    [
        1346,
        1452,
        1827,
        2144,
        2211,
        10685,
        11319,
        11861,
        12464,
        12839,
        21312,
        32552,
        37569,
        47716,
        49666,
        56188,
        312388,
    ],
)
def test_rounding_in_a_weak_or_constant_output_is_not_accused(seed):
    assert Case.draw(seed).verdict(faulty=False) != "wrong_gradient"


@pytest.mark.parametrize(
    "seed", [21313, 23326, 24797, 36436, 37390, 39672, 40675, 55329, 100772, 101141]
)
def test_stairs_in_step_with_the_nodes_or_of_two_heights_are_not_accused(seed):
    assert Case.draw(seed).verdict(faulty=False) != "wrong_gradient"
