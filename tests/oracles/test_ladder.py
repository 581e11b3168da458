"""Staircases, kinks and noise."""

import pytest
import torch

from gradconf import gradcheck
from tests.functions import (
    backward_through,
    decided,
    failure_of,
    leaf,
    leaf_of,
    only_narrow,
    scaled_gradient,
    with_entries,
)
from tests.scenarios import off_by, outcome, sort, starting_with


def cube_root(a, steps):
    low, high = torch.zeros_like(a), torch.full_like(a, 3.7)
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (
            torch.where(middle**3 < a, middle, low),
            torch.where(middle**3 < a, high, middle),
        )
    return low


def _positive(size, seed=0):
    return (leaf(size, seed=seed).detach().abs() + 1.5).requires_grad_()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("steps", [21, 24, 27, 32, 40])
def test_a_bisection_has_the_slope_of_its_large_steps(steps, size, seed):
    def right(a):
        root = cube_root(a.detach(), steps)
        return a * (root + (a - a.detach()) / (3 * root**2))

    a = _positive(size, seed)
    error = failure_of(lambda a: a * cube_root(a.detach(), steps), a)
    assert error.cause == "wrong_gradient" or (steps <= 24 and error.cause == "precision")
    assert gradcheck(right, a)


def test_precision_blames_an_iteration_where_no_cast_is():
    def noisy(a):
        return a.sin() + 1e-3 * (1e15 * a.detach()).sin()

    error = failure_of(noisy, leaf(3))
    assert error.cause == "precision" and "iteration" in str(error)


@pytest.mark.parametrize("size", [5, 300, 5000])
def test_wide_stairs_are_meant(size):
    assert gradcheck(lambda x: x * x.round(decimals=3), leaf(size))
    assert not decided(lambda x: x.round(decimals=3), leaf(size, dtype=torch.float32)).is_bug


def test_wide_stairs_pass_in_single_precision():
    assert gradcheck(lambda x: (x * 100).floor(), leaf(4, dtype=torch.float32))


@pytest.mark.parametrize("distance", [1e-7, -1e-9])
def test_one_jump_nearby_is_no_staircase(distance):
    x = leaf_of([2 + distance, 0.3, 0.4, 0.6])
    assert gradcheck(lambda x: x * x.floor(), x)
    assert failure_of(lambda x: scaled_gradient(x, 2) * x.floor(), x).cause == "wrong_gradient"


@pytest.mark.parametrize("frequency", [1e4, 3e5])
def test_a_fine_smooth_term_is_no_staircase(frequency):
    def wave(x):
        return (frequency * x).sin() / frequency

    assert gradcheck(lambda x: x + wave(x), leaf(6))
    assert failure_of(lambda x: x + wave(x.detach()), leaf(6)).cause == "wrong_gradient"


def test_crowded_kinks_are_no_staircase():
    x = (leaf(3000).detach() * 1e-3 + 0.5).requires_grad_()
    assert gradcheck(lambda x: x.sort().values, x, max_jacobian_entries=0)
    error = failure_of(lambda x: scaled_gradient(x, 0).sort().values, x, max_jacobian_entries=0)
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize("size", [4, 3000])
def test_a_kink_inside_the_first_step_from_one_side(size):
    x = leaf(size, dtype=torch.float32).detach() / 100
    x[0] = 0.01 - 1e-6
    assert gradcheck(lambda x: (x - 0.01).relu(), x.requires_grad_(), max_jacobian_entries=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_mean_of_two_slopes_passes_as_in_torch(dtype):
    x = leaf_of([0.0, 1, -2], dtype)
    assert gradcheck(torch.abs, x) and gradcheck(lambda x: x + (x == 1), x)
    assert failure_of(with_entries(torch.abs, {(0, 0): 0.5}), x).cause == "kink"


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_inputs_of_any_size(dtype, scale):
    x = (_positive(20).detach() * scale).to(dtype).requires_grad_()
    assert gradcheck(torch.log, x)
    assert failure_of(lambda x: scaled_gradient(x, 1.1).log(), x).cause == "wrong_gradient"


def test_noise_between_the_two_sides_excuses_no_gross_fault():
    error = failure_of(lambda a: cube_root(a.detach(), 36) + 0 * a, _positive(3))
    assert error.cause == "wrong_gradient"


def test_no_jacobian_is_built_where_torchs_own_step_fails():
    x = (_positive(2000).detach() * 3e-6).requires_grad_()
    verdict = decided(torch.log, x)
    assert verdict.passed and verdict.evaluations < 300


@pytest.mark.parametrize("weight", [1e-2, 1e-4])
def test_a_weak_dependence_under_an_unseen_rounding_is_not_accused(weight):
    def kernel(x):
        exact = 1 + weight * x.sin()
        return exact + (torch.from_numpy(exact.detach().numpy().astype("float32")) - exact).detach()

    assert not decided(kernel, leaf(12)).is_bug
    assert decided(lambda x: x + (x.round() - x).detach(), leaf(12)).is_bug


def _stairs(x, width):
    """As a solver's result is, with the right gradient."""
    return x + ((x / width + 0.3).round() * width - x).detach()


def _gated(x, dtype):
    return x * x.to(dtype).sigmoid().to(x.dtype)


BLURRED = {
    "a pole in float32": (only_narrow(torch.tan), leaf_of([23.561592, 0.4], torch.float32)),
    "a pole among stairs": (lambda x: _stairs(x, 1e-7).tan(), leaf_of([1.57077974, 0.4])),
    "a dense sort": (lambda x: _gated(x / 50, torch.bfloat16).sort().values, leaf(200)),
    "a sort under rounding": (
        only_narrow(lambda x: x.sort().values + 1000),
        leaf(3000, seed=3, dtype=torch.float32),
    ),
    "a zigzag": (lambda x: (30 * _gated(x, torch.float16)).remainder(1).sub(0.5).abs(), leaf(200)),
}


@pytest.mark.parametrize("name", BLURRED)
def test_a_mean_over_a_pole_or_over_kinks_accuses_nobody(name):
    assert not decided(*BLURRED[name]).is_bug


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_noise_excuses_no_more_in_a_small_function(scale):
    def func(x):
        y = scaled_gradient(x, 1.1).sin()
        return scale * (y + 1e-3 * (1e15 * y.detach()).sin())

    assert not gradcheck(func, leaf(3), raise_exception=False)


@pytest.mark.parametrize(
    ("tied", "dtype"),
    [(3, torch.float32), (5, torch.float32), (3, torch.float64), (200, torch.float64)],
)
@pytest.mark.parametrize("func", [sort, torch.median, lambda x: sort(x.abs() * 3)])
def test_a_tie_of_many_values_is_a_kink(func, tied, dtype):
    x = starting_with([0.25] * tied, tied + 2, dtype)
    assert outcome(only_narrow(func, dtype), x) == "kink"


def test_a_tie_without_a_corner_is_named():
    assert "as in a tie" in str(failure_of(torch.median, leaf_of([0.0] * 3)))
    assert "as in a tie" not in str(failure_of(torch.relu, leaf_of([0.0])))


def test_a_tie_excuses_no_entry_that_it_does_not_touch():
    func = off_by(2, lambda x: x[:3].median() + x[3:].sin().sum(), -1)
    assert outcome(func, starting_with([0.25] * 3, 6)) == "wrong_gradient"
    swapped = backward_through(lambda g: g.flip(0))
    assert outcome(swapped, leaf_of([0.5] * 4)) == "wrong_gradient"


def test_a_loss_does_not_pass_without_the_gradient_of_one_bisection():
    def func(x, a):
        return x.sin().mean() + cube_root(a.detach(), 21).sum()

    for seed in range(12):
        assert outcome(func, (leaf(5000), _positive(1, seed)), fast_mode=True) != "pass"


@pytest.mark.parametrize("size", [2000, 10_000])
def test_an_entry_that_cannot_be_judged_explains_no_residual(size):
    func = with_entries(lambda x: x.sin() + (x * 256).round() / 256, {(3, 3): 0.1})
    assert outcome(func, leaf(size), fast_mode=True) != "pass"
