import sys
import unittest
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck as imported_earlier

import gradconf
from tests.functions import leaf, wrong_jvp


def is_adopted(check):
    """Only gradconf's checker takes forward mode from the scope."""
    with gradconf.settings(check_forward_ad=True):
        return not check(wrong_jvp, leaf(2), raise_exception=False)


def spellings():
    module = sys.modules["torch.autograd.gradcheck"]
    return [imported_earlier, torch.autograd.gradcheck, module.gradcheck]  # noqa: GC001


def test_a_block_adopts_every_spelling_and_leaves_no_trace():
    before, run = spellings(), unittest.TestCase.run
    with gradconf.adopt():
        kept = partial(spellings()[0])
        assert all(map(is_adopted, [*spellings(), kept, gradconf.settings(atol=1e-6)(kept)]))
    assert not any(map(is_adopted, [*spellings(), kept]))
    assert spellings() == before and unittest.TestCase.run is run


def test_adoptions_may_end_in_any_order():
    run = unittest.TestCase.run
    first, second = gradconf.adopt(), gradconf.adopt()
    first.close()
    assert is_adopted(spellings()[0]) and unittest.TestCase.run is not run
    second.close()
    assert not is_adopted(spellings()[0]) and unittest.TestCase.run is run


def test_an_error_names_the_users_line():
    with gradconf.adopt(), pytest.raises(gradconf.ConfigError, match=r"test_adoption\.py:\d+"):
        spellings()[0](torch.sin, leaf(2), atol=-1)


def test_a_plain_unittest_suite_runs_under_its_table(suite, write, pytester):
    code = """
    from torch.autograd import gradcheck
    gradconf.adopt()
    class TestIt(unittest.TestCase):
        def test_known(self): gradcheck(sine_without_jvp, leaf(2))
        def test_wrong(self): gradcheck(wrong_jvp, leaf(2))
    """
    rule = '[[tool.gradconf.broken]]\nchecks = ["forward_ad"]\nreason = "r"\nmatch = "NoJvp"'
    suite(code, table=f"strict = true\n{rule}", apart=True).assert_outcomes(passed=1, failed=1)
    result = pytester.run(sys.executable, "-m", "unittest")
    result.stderr.fnmatch_lines(["ERROR: test_wrong*", "FAILED (errors=1)"])
