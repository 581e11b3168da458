"""A short differential test. `python -m tests.benchmarks differential` is the long one."""

import gradconf
from tests.random_functions import tally


@gradconf.slow
def test_no_fault_passes_and_no_right_gradient_is_accused():
    counts, misjudged = tally(range(200))
    assert misjudged == []
    assert counts["faults beyond twice the tolerance"] > 50 and counts["float32 faults"] > 20
    assert counts["right: pass"] > 180
