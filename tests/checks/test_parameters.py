import pytest
import torch
from torch import nn

from gradconf import gradcheck
from tests.functions import leaf


class ExactAtItsStart(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.start = torch.tensor(values, dtype=torch.float64)
        self.weight = nn.Parameter(self.start.clone())

    def forward(self, x):
        return x * self.start + x.detach() * (self.weight - self.start)


@pytest.mark.parametrize("values", [1.0, 0.0, -0.5, [0.3, 0.3], [0.3, 1.0], [0.3, 0.7, 0.7]])
def test_equal_or_round_values_are_jittered(values):
    assert not gradcheck(ExactAtItsStart(values), leaf(1), strict=True, raise_exception=False)


@pytest.mark.parametrize("values", [0.2, 3.0, [0.3, 0.7], [0.0, 1.0, 2.0]])
def test_values_that_hide_nothing_stay(values):
    assert gradcheck(ExactAtItsStart(values), leaf(1), strict=True)
