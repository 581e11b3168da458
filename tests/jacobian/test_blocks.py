"""Long sweeps that probes of single inputs and blocks of rows make short."""

import pytest
import torch

from tests.functions import backward_through, counting, decided, leaf, with_entries


def _tall(entries=None, dtype=torch.float64):
    """The gradient of a few parameters is approximate in some rows. The other is exact."""
    matrix = leaf(1500, 20, seed=2, dtype=dtype).detach()
    errors = 1 + 2e-6 * leaf(1500, 20, seed=3).detach() * (torch.arange(1500) < 90)[:, None]
    count = counting(lambda g: g)

    def approximate(weights):
        return matrix @ weights.detach() + (matrix * errors) @ (weights - weights.detach())

    term = with_entries(approximate, entries) if entries else approximate
    inputs = (leaf(20, dtype=dtype), leaf(1500, seed=1, dtype=dtype))
    return (lambda weights, x: backward_through(count)(term(weights) + x.sin())), inputs, count


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_an_approximate_gradient_is_proven_with_few_passes(dtype):
    func, inputs, backward = _tall(dtype=dtype)
    verdict = decided(func, inputs)
    assert (verdict.route, verdict.shown.name) == ("blocks of rows", "PROVEN")
    assert verdict.evaluations < 500 and backward.calls < 500 * (1 + dtype.is_complex)


@pytest.mark.parametrize("column", [0, 7, 19])
@pytest.mark.parametrize("rows", [90, 1500])
def test_a_faint_entry_among_errors_within_the_tolerance_is_found(rows, column):
    row = int(leaf(1500, 20, seed=2)[:rows, column].abs().argmin())
    verdict = decided(
        *_tall({(row, column): 2.5e-5 + 2e-3 * abs(leaf(1500, 20, seed=2)[row, column].item())})[:2]
    )
    assert verdict.is_bug and verdict.detail.cells == [(row, column)]
