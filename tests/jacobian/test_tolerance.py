"""The scale of a gradient hides no gross fault, and a looser tolerance loses no pass."""

import pytest
import torch

from gradconf import CheckFailed, gradcheck
from tests.functions import (
    counting,
    custom,
    decided,
    failure_of,
    leaf,
    leaf_of,
    only_narrow,
    scaled_gradient,
    with_entries,
)
from tests.scenarios import around, off_by, outcome, starting_with

MODES = [{}, {"check_backward_ad": False}, {"fast_mode": True}]


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("scale", [1e-9, 1e-4, 1e9])
@pytest.mark.parametrize("reduce", [torch.clone, torch.mean])
def test_scaling_changes_no_verdict(reduce, scale, dtype, options):
    x, factors = leaf(40, dtype=dtype), torch.ones(40, dtype=dtype)
    factors[-5:] = 1.05
    assert gradcheck(lambda x: scale * reduce(x.sin()), x, **options)
    error = failure_of(lambda x: scale * reduce(scaled_gradient(x, factors).sin()), x, **options)
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize("options", MODES)
@pytest.mark.parametrize("scale", [1, 1e-8])
@pytest.mark.parametrize("share", [1e-3, 2e-6])
def test_a_faint_input_or_output_is_held_to_its_own_size(share, scale, options):
    inputs = (leaf(30), leaf(30, seed=1))
    for func in (
        lambda a, b: scale * (a.sin() + share * b.detach().sin()),
        lambda a, b: scale * (a.sin() + share * scaled_gradient(b, 2).sin()),
        lambda a, b: (scale * a.sin(), scale * share**2 * scaled_gradient(b, 2).sin()),
    ):
        assert failure_of(func, inputs, **options).input == "inputs[1]"


def test_what_is_left_to_torchs_rule():
    inputs = (leaf(30), leaf(30, seed=1))
    assert gradcheck(lambda a, b: a.sin() + 2e-8 * b.detach(), inputs)
    assert gradcheck(lambda a, b: 1 + 2e-10 * scaled_gradient(a, 2), inputs)
    assert not gradcheck(
        lambda a, b: 1 + 3e-8 * scaled_gradient(a, 2), inputs, raise_exception=False
    )
    assert gradcheck(lambda a, b: 1e-6 * scaled_gradient(a, 1.005).sin(), inputs)
    assert gradcheck(lambda a, b: 1e-6 * scaled_gradient(a, 2).sin(), inputs, atol=1e-5)
    assert gradcheck(with_entries(lambda a: 1e-3 * a.sin(), {(0, 1): 2e-7}), inputs[0])
    assert failure_of(with_entries(lambda a: 1e-3 * a.sin(), {(0, 1): 3e-6}), inputs[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "func",
    [
        lambda x: x.softmax(0).sum(),
        lambda x: (x - x.mean()).sum(),
        lambda x: x / x,
        lambda x: (x * 0.3 - 36.5).exp().add(1).log(),
    ],
)
def test_the_rounding_left_in_a_constant_function_is_no_gradient(func, dtype):
    assert gradcheck(func, leaf(12, dtype=dtype))


def test_a_gradient_of_a_tiny_constant_is_wrong():
    def straight_through(x):
        return 1e-8 * (x + (x.round() - x).detach())

    assert failure_of(straight_through, leaf(12)).cause == "wrong_gradient"


def test_a_mean_loss_without_a_gradient_fails_soon():
    loss = counting(lambda x: scaled_gradient(x, 0).square().mean())
    assert failure_of(loss, leaf(500, 1000)).cause == "wrong_gradient"
    assert loss.calls < 400


@pytest.mark.parametrize("looser", [{"atol": 1e-5}, {"atol": 2e-5}, {"rtol": 2e-3}, {"rtol": 0.1}])
@pytest.mark.parametrize("size", [5, 3000])
@pytest.mark.parametrize(
    "func", [torch.exp, lambda x: x.cumsum(0), lambda x: x.square().mean(), lambda x: x.sin() + 100]
)
def test_a_looser_tolerance_loses_no_pass(func, size, looser):
    x = leaf(size, dtype=torch.float32)
    assert gradcheck(func, x)
    verdict = decided(func, x, **looser)
    assert verdict.passed and verdict.evaluations < 300


def test_a_loud_function_is_held_to_what_float64_can_show():
    matrix = leaf(6, 6).detach().triu()
    assert gradcheck(lambda x: 1e12 * ((matrix @ x + x.sum()) - x.sum()), leaf(6))


def test_a_loud_row_hides_no_faint_one_in_single_precision():
    x = leaf_of([-1, -0.5, 0.1, 2, 4], torch.float32)
    error = failure_of(lambda x: (4 * scaled_gradient(x, x.detach() > -0.7)).exp(), x)
    assert (error.cause, error.input_index) == ("wrong_gradient", (0,))


def test_a_tight_tolerance_is_not_widened_by_noise():
    x, factors = leaf(200, dtype=torch.float32), torch.ones(200)
    factors[66] = 1 + 2e-4
    tight = {"rtol": 1e-4, "atol": 0, "raise_exception": False}
    assert not gradcheck(lambda x: scaled_gradient(x, factors).exp(), x, **tight)
    assert gradcheck(torch.exp, x[:20].detach().clamp(-1, 1).requires_grad_(), **tight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("func", "size"), [(torch.log, 1e8), (lambda x: x.square().mean(), 1e-9)])
def test_the_size_of_the_inputs_hides_no_fault(func, size, dtype):
    x = ((leaf(30, dtype=dtype).detach().abs() + 1) * size).requires_grad_()
    assert gradcheck(func, x)
    assert failure_of(lambda x: func(scaled_gradient(x, -1)), x).cause == "wrong_gradient"


def test_values_whose_squares_overflow():
    assert gradcheck(lambda x: 1e160 * x.exp(), leaf(200))
    assert failure_of(lambda x: 1e160 * scaled_gradient(x, 2).exp(), leaf(200))


def test_one_outputs_rounding_in_anothers_gradient_is_no_fault():
    def saturated(x):
        return x.sin(), with_entries(lambda x: 1e-14 * x, {(0, 1): 3e-14})(x)

    assert gradcheck(saturated, leaf(5))


def test_a_residue_of_float32_is_not_called_wrong_by_the_wider_version():
    def norm(x, weight):
        return torch.nn.functional.layer_norm(x, (1,), weight)

    inputs = (leaf_of([-4.3228045], torch.float32), leaf_of([-8.4783735], torch.float32))
    try:
        gradcheck(norm, inputs)
    except CheckFailed as error:
        assert error.cause == "precision"


def test_linearity_allows_a_solver_its_noise_in_what_should_be_zero():
    def noisy(x, g):
        return 1e-30 * g * (2 if g.abs().max() < 10 else 0.01)

    noise = custom(torch.zeros_like, noisy)
    assert gradcheck(lambda a, b: a.sin() + noise(b), (leaf(4), leaf(4)), check_linearity=True)


def test_a_spurious_entry_in_a_loud_row_is_confirmed():
    error = failure_of(with_entries(lambda x: 1e9 * x.sin(), {(3, 150): 3e-5}), leaf(400))
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize("func", [torch.log, torch.reciprocal, torch.rsqrt])
@pytest.mark.parametrize("size", [2, 3000])
@pytest.mark.parametrize("eps", [None, 1e-6])
def test_a_step_that_ends_on_a_pole_excuses_nothing(func, size, eps):
    x = around(0.6, 0.3, size).detach()
    x[0] = 1e-6
    assert outcome(off_by(0, func, 0), x.requires_grad_(), eps=eps) == "wrong_gradient"
    assert outcome(func, x, eps=eps) == "pass"


@pytest.mark.parametrize(("factor", "expected"), [(1.002, "pass"), (1.008, "wrong_gradient")])
def test_a_set_atol_is_not_widened_to_what_the_default_allows(factor, expected):
    func = off_by(factor, lambda x: 3e-6 * x.sin(), 0)
    assert outcome(func, starting_with([0.3], 20), atol=1e-8) == expected


@pytest.mark.parametrize("factor", [0, -1, 5])
def test_a_kink_does_not_make_a_small_float32_loss_look_constant(factor):
    func = only_narrow(off_by(factor, lambda x: 1e-5 * x.relu().mean()))
    assert outcome(func, starting_with([0], 20, torch.float32)) == "wrong_gradient"
    assert outcome(func, leaf_of([0, 0.25, 2.25], torch.float32)) == "wrong_gradient"
    for seed in range(12):
        x = leaf(8, seed=seed, dtype=torch.float32).detach()
        x[:2] = torch.tensor([0, 0.6])
        assert outcome(func, x.requires_grad_()) == "wrong_gradient"
