"""A `nondeterministic` failure names its cause, and offers `nondet_tol` only for rounding."""

import random
from itertools import count

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.functions import custom, failure_of, leaf


def reading_stale_memory(size):
    """Outside the search, this stands for whatever the allocator happens to return."""
    passes = count(1)

    def backward(x, g):
        is_search = torch.are_deterministic_algorithms_enabled()
        return g + (torch.empty_like(g) if is_search else size * next(passes))

    return custom(torch.clone, backward)


def unreplayed(x):
    return checkpoint(dropped, x, use_reentrant=False, preserve_rng_state=False)


def dropped(x):
    return functional.dropout(x).sin()


@pytest.mark.parametrize(
    ("func", "words"),
    [
        (reading_stale_memory(1e-9), "never written"),
        (reading_stale_memory(1e30), "never written"),
        (unreplayed, "backward draws new random numbers"),
        (lambda x: x * random.random(), "Python's random"),
        (custom(torch.clone, lambda x, g: g * (1 + 1e-9 * random.random())), "Python's random"),
    ],
)
def test_a_cause_is_named_and_no_tolerance_is_offered(func, words):
    error = failure_of(func, leaf(40))
    assert error.cause == "nondeterministic" and words in str(error)
    assert "would cover it" not in str(error)
