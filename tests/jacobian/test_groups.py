"""Entries that are each too faint for finite differences."""

import pytest
import torch
from torch.nn import functional

from gradconf import gradcheck
from tests.functions import counting, decided, failure_of, leaf, only_narrow, scaled_gradient

ROWS, CLASSES = 64, 2060


def cross_entropy(last_block):
    factors = torch.ones(CLASSES)
    factors[2048:] = last_block
    return lambda z: functional.cross_entropy(scaled_gradient(z, factors), torch.arange(ROWS) * 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("last_block", [0, 2])
def test_the_last_block_of_a_cross_entropy(last_block, dtype):
    loss = counting(cross_entropy(last_block))
    error = failure_of(loss, leaf(ROWS, CLASSES, dtype=dtype))
    assert error.cause == "wrong_gradient" and loss.calls < 500
    assert error.input_index[1] >= 2048 if error.input_index else ", 20" in str(error)


def test_a_right_cross_entropy_is_confirmed_in_groups():
    verdict = decided(only_narrow(cross_entropy(1)), leaf(ROWS, CLASSES, dtype=torch.float32))
    assert (verdict.route, verdict.shown.name) == ("groups of inputs", "WITHIN_NOISE")
    assert verdict.evaluations < 120


def test_a_faint_region_is_named():
    factors = torch.ones(512)
    factors[-64:] = 0
    x = leaf(1024, 512, dtype=torch.float32).detach().sigmoid().requires_grad_()
    error = failure_of(lambda x: (scaled_gradient(x, factors) + 3).square().mean(), x)
    assert error.cause == "wrong_gradient" and error.input_index is None
    assert "moved together" in str(error) and ", 448:" in str(error)
    assert error.region[1].start == 448


@pytest.mark.parametrize("options", [{}, {"check_backward_ad": False}])
@pytest.mark.parametrize("factor", [0, 1, 1.05])
def test_a_mean_of_many_is_confirmed_as_a_whole(factor, options):
    x = leaf(300_000, dtype=torch.float32)
    verdict = decided(
        only_narrow(lambda x: scaled_gradient(x, factor).square().mean() + 3), x, **options
    )
    assert verdict.shown.name == ("WITHIN_NOISE" if factor == 1 else "WRONG")


@pytest.mark.parametrize("factor", [0, 2])
def test_a_small_input_beside_a_large_one_never_passes_unseen(factor):
    def loss(x, b):
        return x.square().sum() + 3e-3 * scaled_gradient(b, factor).square().sum()

    error = failure_of(loss, (leaf(2000, dtype=torch.float32), leaf(3, dtype=torch.float32)))
    assert error.input == "inputs[1]"


def test_an_input_that_stays_under_the_noise_is_undecided():
    inputs = (leaf(20_000, dtype=torch.float32), leaf(3, dtype=torch.float32))
    error = failure_of(only_narrow(lambda x, b: x.square().sum() + 1e-3 * b.sum()), inputs)
    assert (error.cause, error.input) == ("precision", "inputs[1]")


def test_an_unused_input_and_one_that_cancels_pass():
    inputs = (leaf(30, 20, dtype=torch.float32), leaf(30, 1, dtype=torch.float32))
    assert gradcheck(lambda x, b: x.square().sum(), inputs)
    assert gradcheck(lambda x, b: (x + b).softmax(1), inputs, max_jacobian_entries=0)


def test_a_jump_that_blurs_all_dense_directions_leaves_single_entries_to_decide():
    func = only_narrow(functional.hinge_embedding_loss)
    x, labels = leaf(5, dtype=torch.float32), torch.tensor([1.0, -1, 1, 1, -1], requires_grad=True)
    assert gradcheck(func, (x, labels))
    assert not gradcheck(
        lambda x, y: func(scaled_gradient(x, 2), y), (x, labels), raise_exception=False
    )
