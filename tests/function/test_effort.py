import pytest
import torch
from torch import nn

from gradconf import gradcheck
from tests.functions import leaf_of


class Solver(nn.Module):
    """It takes `steps` steps where `is_easy`, and elsewhere it would never end."""

    def __init__(self, is_easy, steps=3):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.field = nn.Identity()
        self.is_easy, self.steps = is_easy, steps

    def forward(self, x):
        for _ in range(self.steps if self.is_easy(x, self.gain) else 50_000):
            x = self.field(x)
        if not self.is_easy(x, self.gain):
            pytest.fail("nothing ended the solver")
        return self.product(x)

    def product(self, x):
        return x * self.gain


@pytest.mark.parametrize(
    "is_easy", [lambda x, gain: gain.min() > 0.95, lambda x, gain: x[0] < x[2]]
)
def test_a_solver_that_runs_away_at_other_values_is_ended(is_easy):
    assert gradcheck(Solver(is_easy), leaf_of([1.0, 2.0, 3.0]), strict=True)
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_function_with_many_module_calls_is_still_checked_there():
    class Forgetful(Solver):
        def product(self, x):
            return x + x.detach() * (self.gain - 1)

    slow = Forgetful(lambda *_: True, steps=1200)
    assert gradcheck(slow, leaf_of([1.0, 2.0, 3.0]))
    assert not gradcheck(
        slow, leaf_of([1.0, 2.0, 3.0]), check_parameters=True, raise_exception=False
    )
