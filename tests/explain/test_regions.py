"""Where a failure against a twin lies, and what it looks like."""

import torch

from gradconf.explain.regions import picture, wrong_elements
from tests.functions import failure_of
from tests.test_twins import narrow, spoiled


def test_a_huge_error_does_not_hide_a_clear_one():
    found = wrong_elements(torch.tensor([0.5, 2, 10, 1e6]))
    assert found.tolist() == [False, False, True, True]


def test_a_picture_fits_a_terminal():
    wrong = torch.ones(500, 500, dtype=torch.bool).triu()
    _, *rows = picture(wrong, (slice(0, 500), slice(0, 500)))
    assert {len(row) for row in rows} == {48} and len(rows) == 6


def test_a_factor_is_named_only_if_it_explains_the_error():
    def message(rule):
        return str(failure_of(spoiled(rule), narrow(300), reference=torch.sin))

    assert "constant factor" in message(lambda g: g * 1.1)
    assert "constant factor" not in message(lambda g: g * torch.linspace(0.5, 3, 300))
