import random

import pytest
import torch

from gradconf.jacobian.homing import home_in
from tests.functions import counting, decided, leaf, with_entries


def _found(errors):
    def share_of(stretch, factors):
        return float((errors[stretch] * (1 if factors is None else factors)).sum())

    counted = counting(share_of)
    return home_in(len(errors), float(errors.sum()), counted, errors.device), counted.calls


@pytest.mark.parametrize("seed", range(10))
def test_a_lone_fault_is_found_in_a_few_passes(seed):
    count = random.Random(seed).randrange(2, 300_000)
    position = random.Random(seed).choice([0, count - 1, count // 3, count // 2 + 1]) % count
    errors = leaf(count, seed=seed).detach() * 1e-8
    errors[position] = -1
    found, passes = _found(errors)
    assert found == position and passes <= 4


def test_a_guess_between_two_faults_is_given_up():
    errors = torch.zeros(100_000, dtype=torch.float64)
    errors[[10, 90_000]] = 1
    assert _found(errors)[0] is None


@pytest.mark.parametrize("entries", [{(5, 40_000): 1.0}, {(5, 40_000): 1.0, (30_000, 9): -1.0}])
def test_a_large_failure_names_a_wrong_entry(entries):
    verdict = decided(with_entries(torch.sin, entries), leaf(50_000))
    assert verdict.detail.cells[0] in entries
    assert verdict.evaluations <= (70 if len(entries) == 1 else 110)
