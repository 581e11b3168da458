import random

import pytest
import torch
from torch.nn import functional

from gradconf import gradcheck, gradgradcheck
from gradconf.function.shrinking import Cut, cuts, shrunk
from tests.checks.helpers import rejected
from tests.functions import custom, failure_of, leaf, sine


def in_whole_blocks(x, g):
    return g * x.cos() * (torch.arange(x.shape[-1], device=x.device) < x.shape[-1] // 8 * 8)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_ragged_block_is_reported_at_the_smallest_size(dtype):
    error = rejected("shapes", custom(torch.sin, in_whole_blocks), leaf(3, 16, dtype=dtype))
    assert error.cause == "wrong_gradient" and "inputs has the shape [3, 1]" in str(error)
    assert gradcheck(sine, leaf(3, 16, dtype=dtype), check_shapes=True)


@pytest.mark.parametrize("reference", [None, torch.sin])
def test_half_precision(reference):
    x = leaf(3, 16, dtype=torch.bfloat16)
    rejected("shapes", custom(torch.sin, in_whole_blocks), x, reference=reference)
    assert gradcheck(sine, x, reference=reference, check_shapes=True)


def test_sizes_that_forward_refuses_are_passed_over():
    def forward(x):
        assert x.shape[-1] > 1
        return x.sin()

    assert "[3, 15]" in str(rejected("shapes", custom(forward, in_whole_blocks), leaf(3, 16)))
    assert gradcheck(lambda x: x.view(2, 3).sin(), leaf(6), check_shapes=True)


def test_a_backward_that_raises_on_an_empty_batch():
    func = custom(torch.neg, lambda x, g: -g.view(len(g), -1))
    assert "[0, 4]" in str(rejected("shapes", func, leaf(3, 4)))


def test_equal_lengths_and_integers_change_together():
    seen = set()

    def func(x, shape, *, weight, dim):
        seen.add((*x.shape, *shape, *weight.shape, dim))
        return (x * weight).cumsum(dim - 1)

    kwargs = {"weight": leaf(5), "dim": 2}
    assert gradcheck(func, (leaf(2, 5), (5,)), kwargs=kwargs, check_shapes=True)
    sizes = [(2, 5), (2, 1), (1, 5), (2, 4), (0, 5)]
    assert seen == {(rows, n, n, n, 2) for rows, n in sizes}


def test_second_order_with_given_grad_outputs():
    func = custom(torch.cos, lambda x, g: -g * custom(torch.sin, in_whole_blocks)(x))
    options = {"grad_outputs": leaf(8, seed=1), "check_shapes": True}
    assert failure_of(func, leaf(8), gradgradcheck, **options).check == "shapes"


@pytest.mark.parametrize(
    ("func", "index"),
    [
        (lambda x, i: x.gather(1, i), [[4, 0], [2, 3], [1, 4]]),
        (lambda x, i: x.take(i), [14, 0, -15, 7]),
        (lambda x, i: functional.cross_entropy(x, i), [4, -100, 1]),
        (lambda x, i: x.sin().index_copy(1, i, x), [4, 2, 3, 0, 1]),
    ],
)
def test_indices_stay_valid_and_distinct(func, index):
    def guarded(x, i):
        try:
            return func(x, i)
        except (IndexError, RuntimeError) as error:
            errors.append(str(error))
            raise

    errors = []
    assert gradcheck(guarded, (leaf(3, 5), torch.tensor(index)), check_shapes=True)
    assert [each for each in errors if "bound" in each or "range" in each] == []


def test_no_size_is_tried_that_a_closures_indices_would_overrun():
    index, widths = torch.tensor([0, 4]), set()

    def func(x):
        widths.add(x.shape[1])
        return x[:, index]

    assert gradcheck(func, leaf(9, 5), check_shapes=True) and widths == {5}
    assert gradcheck(func, leaf(9, 7), check_shapes=True) and widths == {5, 6, 7}


def test_any_index_of_any_dimension_stays_in_range():
    draw, tried = random.Random(0), 0
    for _ in range(300):
        x = torch.zeros([draw.randint(1, 6) for _ in range(draw.randint(1, 3))])
        dim = draw.randrange(x.dim())
        length = x.shape[dim]
        index = torch.tensor([draw.randrange(-length, length) for _ in range(draw.randint(1, 6))])
        for smaller in filter(None, (shrunk([x, index], cut) for cut in cuts([x, index]))):
            length, tried = smaller[0].shape[dim], tried + 1
            assert all(-length <= each < length for each in smaller[1].tolist())
    assert tried > 500


@pytest.mark.parametrize(("given", "expected"), [([0, 4, 9], [0, 4, 8]), ([5, 1, 3], [5, 1, 2])])
def test_offsets_and_sizes_still_cover_their_dimension(given, expected):
    tensors = [torch.zeros(9), torch.tensor(given)]
    assert shrunk(tensors, Cut(9, 8))[1].tolist() == expected
    assert shrunk(tensors, Cut(3, 2)) is None
