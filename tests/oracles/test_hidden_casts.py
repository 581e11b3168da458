"""Telling float32 arithmetic from float64 by the values alone."""

from contextlib import ExitStack

import pytest
import torch

from gradconf.function.binding import Binding
from gradconf.function.subject import Subject
from gradconf.oracles.hidden_casts import rounds_unseen


def single(x):
    return x.float().double()


CASES = {
    "float64": (torch.sin, False),
    "a sharp bend": (lambda x: (1000 * x).sin(), False),
    "a value of a hundred slopes": (lambda x: x + 100, False),
    "a value that hides its slope": (lambda x: x + 3e4, None),
    "float32": (single, True),
    "a coarse sum": (lambda x: single(x + 60) - 60, True),
    "a term of 5%": (lambda x: x + 0.05 * single(x), True),
    "a term of 0.1%": (lambda x: x + 0.001 * single(x), False),
    "a third of the elements": (lambda x: torch.cat([single(x[:17]), x[17:]]), True),
    "one element": (lambda x: torch.cat([single(x[:1]), x[1:]]), False),
}


@pytest.mark.parametrize("name", CASES)
def test_rounds_unseen(name):
    func, expected = CASES[name]
    x = torch.linspace(1.01, 2, 50, dtype=torch.float64, requires_grad=True)
    with ExitStack() as undo:
        binding = Binding(func, x, {}, undo, masked=False, parameters=False)
        assert rounds_unseen(Subject(binding)) is expected
