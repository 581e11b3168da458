"""Running a function with more digits, or on another grid."""

import pytest
import torch

from gradconf import gradcheck
from gradconf.function.arithmetic import Grid, Widening
from tests.functions import counting, failure_of, scaled_gradient
from tests.test_twins import BF16, narrow

GRID = Grid(8, 1.3)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3])),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_every_layout_is_rounded(convert):
    values = torch.linspace(1.01, 2, 12, dtype=torch.float64).view(3, 4)
    given = convert(values.clone())
    with Widening(torch.float64, [BF16], GRID, None):
        result = given * 1.1
    assert torch.equal(result.values().flatten(), GRID.rounded(values * 1.1).flatten())
    assert torch.equal(given.values().flatten(), values.flatten())


def test_a_large_tensor_is_rounded_as_a_small_one():
    values = torch.linspace(1.001, 1.002, 200_000, dtype=torch.float64)
    expected = GRID.rounded(values)
    GRID.round_inexact(values)
    assert torch.equal(values, expected)


def test_numbers_drawn_in_the_inputs_dtype_stay_the_same():
    def noisy(x):
        return x * torch.rand(x.shape, dtype=x.dtype)

    assert gradcheck(noisy, narrow(30), reference=noisy)


def test_the_wider_version_of_a_view_has_its_memory_around_it():
    view = narrow(20).detach()[5:9].requires_grad_()
    assert gradcheck(lambda x: x.as_strided((2, 2), (1, 2), 5).sin(), view)


@pytest.mark.parametrize("tied", [lambda x: x.sort().values, lambda x: x.view(-1, 100).amax(1)])
def test_many_ties_are_parted_before_they_are_traced(tied):
    x = torch.arange(8000).to(BF16).requires_grad_()
    func = counting(tied)
    assert gradcheck(func, x) and func.calls < 300
    assert failure_of(lambda x: func(scaled_gradient(x, 1.1)), x).cause == "wrong_gradient"


def test_a_small_input_is_not_searched_for_ties():
    seen = set()
    assert gradcheck(lambda x: seen.add(x) or x.sin(), narrow(100))
    assert len(seen) == 2


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_an_operator_in_another_dtype_still_saves_what_its_backward_reads():
    matrix, x = torch.eye(3, dtype=torch.float64).to_sparse_csr(), narrow(3, 2, dtype=torch.float64)
    with Widening(torch.float64, [BF16], None, BF16):
        _, chosen = torch.ops.aten._sparse_mm_reduce_impl(matrix, x, "amax")
    assert chosen.shape == (3, 2)
