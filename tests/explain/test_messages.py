"""Whether a failure is real, and single precision."""

import pickle
import random

import pytest
import torch

from gradconf import gradcheck, gradgradcheck
from tests.functions import (
    custom,
    failure_of,
    leaf,
    leaf_of,
    only_narrow,
    scaled_gradient,
    sine,
    with_entries,
)


def _among(size, *values, dtype=torch.float64):
    filler = leaf(size, dtype=dtype).detach().abs() + 0.5
    return torch.cat([filler, torch.tensor(values, dtype=dtype)]).requires_grad_()


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("size", [0, 20, 20_000])
@pytest.mark.parametrize(
    ("func", "values", "cause"),
    [
        (torch.relu, [0.0], "kink"),
        (lambda x: x.relu() * x.exp(), [0.0], "kink"),
        (lambda x: x.clamp(max=0.25), [0.25], "kink"),
        (lambda x: x.sort().values, [0.1, 0.1], "kink"),
        (lambda x: x + x.floor(), [1.0], "kink"),
        (torch.sqrt, [0.0], "kink"),
        (torch.log, [-1.0], "precision"),
        (torch.reciprocal, [0.0], "precision"),
        (lambda x: x.bfloat16().sin().double(), [0.3], "precision"),
        (lambda x: x + 1e15, [0.3], "precision"),
        (lambda x: torch.where(x > 0, x.sqrt(), 0), [-1.0], None),
    ],
)
def test_causes(func, values, cause, size, forward):
    x = _among(size, *values)
    if cause is None and forward:  # the tangent of `where` selects, so no NaN gets in
        assert gradcheck(func, x, check_backward_ad=False)
    else:
        error = failure_of(func, x, check_backward_ad=not forward)
        assert error.cause == (cause or "wrong_gradient")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_kink_names_the_element_and_both_slopes(dtype):
    error = failure_of(lambda x: torch.nn.functional.leaky_relu(x, 0.25), leaf_of([1, 0], dtype))
    assert (error.cause, error.input_index) == ("kink", (1,))
    assert "left   0.25" in str(error) and "right  1" in str(error)


def test_a_wrong_gradient_outranks_a_kink():
    faulty = with_entries(torch.relu, {(2, 2): 1.0})
    assert failure_of(faulty, leaf_of([0.0, 1, 2])).cause == "wrong_gradient"


@pytest.mark.parametrize("size", [0, 300, 20_000])
@pytest.mark.parametrize("distance", [5e-7, -1e-8, 1e-10, -1e-12])
def test_a_step_that_only_crosses_a_kink_shrinks(distance, size):
    assert gradcheck(torch.relu, _among(size, distance), check_forward_ad=True)
    assert gradcheck(lambda x: x.sort().values, _among(size, 0.2, 0.2 + distance))
    wrong = with_entries(torch.relu, {(size, size): 0.3})
    assert failure_of(wrong, _among(size, distance)).cause == "wrong_gradient"


@pytest.mark.parametrize("func", [torch.log, torch.sqrt, torch.reciprocal])
def test_inputs_near_the_edge_of_the_domain(func):
    assert gradcheck(func, leaf_of([1e-9, 1.0]))


def test_a_function_that_refuses_nearby_points():
    def guarded(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x * x

    assert gradcheck(guarded, leaf_of([1e-7, 1, 2, 3]))
    assert "ValueError: negative" in str(failure_of(guarded, leaf_of([0.0, 1])))


def test_a_larger_step_escapes_the_rounding_of_large_values_unless_eps_is_set():
    assert gradcheck(lambda x: 1e7 + x / 1000, leaf(1))
    assert failure_of(lambda x: 1e7 + x / 1000, leaf(1), eps=1e-6).cause == "precision"
    assert (
        failure_of(lambda x: 1e7 + scaled_gradient(x, 2) / 1000, leaf(1)).cause == "wrong_gradient"
    )


def test_huge_inputs_get_a_step_that_they_can_feel():
    assert gradcheck(torch.amax, leaf_of([3e13, 1, 2]))
    assert failure_of(lambda x: scaled_gradient(x, 2), leaf_of([3e13])).cause == "wrong_gradient"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 20_000])
def test_half_precision_cannot_decide(dtype, size):
    error = failure_of(
        only_narrow(torch.sin, dtype), leaf(size).detach().to(dtype).requires_grad_()
    )
    assert error.cause == "precision" and "reference=" in str(error)


@pytest.mark.parametrize("size", [2, 40, 20_000])
def test_nondeterminism_in_either_pass(size):
    noise = random.Random(0)
    unsteady = custom(torch.sin, lambda x, g: g * x.cos() * (1 + 1e-13 * noise.random()))
    error = failure_of(unsteady, leaf(size))
    assert error.cause == "nondeterministic" and "nondet_tol=" in str(error)
    assert gradcheck(unsteady, leaf(size), nondet_tol=1e-11)
    assert failure_of(lambda x: x + noise.random(), leaf(size)).cause == "nondeterministic"


@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("factor", "hint"), [(0, "zero"), (-1, "sign"), (2.5, "factor of 2.5")])
def test_hints(factor, hint, dtype, forward):
    x = leaf(12, dtype=dtype)
    error = failure_of(lambda x: scaled_gradient(x, factor).sin(), x, check_backward_ad=not forward)
    assert hint in str(error).splitlines()[-1]


def test_a_missing_conjugate_is_hinted_and_no_pattern_is_invented():
    z = leaf(6, dtype=torch.complex128)
    error = failure_of(custom(torch.sin, lambda x, g: g * x.cos()), z)
    assert "conjugate" in str(error) and isinstance(error.analytical, complex)
    assert "Hint" not in str(failure_of(with_entries(torch.sin, {(1, 2): 1.0}), leaf(6)))


def test_a_failure_pickles():
    error = failure_of(lambda x: scaled_gradient(x, 2), leaf(3))
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), vars(copy)) == (str(error), vars(error))


def _only_in_single_precision(x):
    assert x.dtype in (torch.float32, torch.complex64)
    return sine(x)


@pytest.mark.parametrize("size", [1, 7, 500, 50_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_single_precision_passes_right_and_fails_wrong(dtype, size):
    x = leaf(size, dtype=dtype)
    assert gradcheck(_only_in_single_precision, x, strict=True)
    assert gradgradcheck(_only_in_single_precision, x)
    assert failure_of(lambda x: scaled_gradient(x, 1.01).sin(), x).cause == "wrong_gradient"


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1e4])
def test_single_precision_follows_the_scale(scale, size):
    x = leaf(size, dtype=torch.float32)
    assert gradcheck(lambda x: scale * x.tanh(), x)
    assert gradcheck(torch.square, (x * scale).detach().requires_grad_())
    assert not gradcheck(
        lambda x: scale * scaled_gradient(x, 1.05).tanh(), x, raise_exception=False
    )


def test_autograds_own_rounding_is_not_called_wrong():
    noisy = only_narrow(with_entries(torch.sin, {(0, 1): 5e-4}))
    assert failure_of(noisy, leaf(2, dtype=torch.float32)).cause == "precision"
    plain = with_entries(torch.sin, {(0, 1): 5e-3})
    assert failure_of(plain, leaf(2, dtype=torch.float32)).cause == "wrong_gradient"


def test_a_value_that_the_user_set_is_never_loosened():
    x = leaf(20, dtype=torch.float32)
    assert failure_of(torch.exp, x, atol=1e-9, rtol=1e-9).cause == "precision"
    assert "eps=1e-06" in str(failure_of(torch.exp, x, eps=1e-6))
    assert not gradcheck(lambda x: x + 0.03 * x.detach(), x, atol=0.02, raise_exception=False)
    assert gradcheck(torch.exp, x, eps=1e-3, atol=1e-2)
    assert not gradcheck(lambda x: scaled_gradient(x, 1 + 1e-7), leaf(50), **TIGHT)


TIGHT = {"atol": 1e-8, "rtol": 0, "raise_exception": False}
