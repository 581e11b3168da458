import pytest
import torch
from torch.nn import functional

from gradconf import gradcheck, gradgradcheck
from tests.checks.helpers import positive, rejected
from tests.functions import custom, failure_of, leaf, leaf_of


def sinc_of_norm(guard):
    def func(v):
        square = v.square().sum(-1, keepdim=True)
        norm = guard(square).sqrt()
        return v * torch.where(square > 1e-4, norm.sin() / norm, 1 - square / 6)

    return func


def softplus(guard):
    return lambda x: torch.where(x > 30, x, guard(x).exp().log1p())


def prod(x, g):
    return g * x.prod() / x


FAULTS = {
    "a first row of zeros": sinc_of_norm(lambda square: square),
    "large magnitudes": softplus(lambda x: x),
    "of zero": custom(torch.prod, prod),
    "equal elements": lambda x: (x[0, 1:] - x[0, :1]).square().sum().sqrt().cos() / x[0].sum(),
    "two equal rows": lambda x: (x[0] - x[1]).square().sum().sqrt().cos(),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("words", FAULTS)
def test_a_nan_where_the_function_is_smooth(words, dtype):
    x = positive(2, 3, dtype=dtype)
    error = rejected("special_values", FAULTS[words], x)
    assert error.cause == "wrong_gradient" and words in str(error)
    assert torch.equal(x, positive(2, 3, dtype=dtype))


def test_a_gradient_beyond_the_range_of_its_dtype_is_passed_over():
    x = leaf_of([1e-3, 1.0], torch.float32)  # enlarged, the value is 1e38 and a slope 1e39
    assert gradcheck(lambda x: x[0] * 1e19 * x[1] ** 10, x, check_special_values=True)


def test_half_precision():
    rejected("special_values", FAULTS["a first row of zeros"], positive(2, 3, dtype=torch.bfloat16))


def test_a_finite_gradient_that_is_wrong_only_there():
    masked = custom(torch.sin, lambda x, g: g * x.cos() * (x != 0))
    assert rejected("special_values", masked, leaf(2, 3)).analytical == 0


def test_equal_arguments():
    inputs = leaf(3), leaf(3, seed=1)
    error = rejected("special_values", lambda a, b: (a - b).square().sum().sqrt().cos(), inputs)
    assert "inputs[1] equals inputs[0]" in str(error)


@pytest.mark.parametrize("seed", range(3))
def test_a_norm_layer_may_lose_digits_at_a_constant_row(seed):
    inputs = leaf(4, 16, seed=seed, dtype=torch.float32), leaf(16, seed=9, dtype=torch.float32)
    layer = lambda x, weight: functional.layer_norm(x, (16,), weight)  # noqa: E731
    assert gradcheck(layer, inputs, check_special_values=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_a_reference(dtype):
    masked, x = custom(torch.sin, lambda x, g: g * x.cos() * (x != 0)), leaf(4, 8, dtype=dtype)
    rejected("special_values", masked, x, reference=torch.sin)
    assert gradcheck(torch.sin, x, reference=torch.sin, check_special_values=True)


def test_second_order():
    func = custom(lambda x: x**3 / 3, lambda x, g: g * x.square().sqrt().square())
    error = failure_of(func, leaf(3), gradgradcheck, check_special_values=True)
    assert error.check == "special_values"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "func",
    [
        sinc_of_norm(lambda square: square.clamp(min=1e-5)),
        softplus(lambda x: x.clamp(max=31)),
        torch.abs,
        torch.sqrt,
        torch.log,
        torch.exp,
        torch.prod,
        torch.sin,
        lambda x: functional.normalize(x[..., None], dim=-1),
        functional.tanhshrink,
        lambda x: x.median(-1).values,
        functional.normalize,
        lambda x: x.square().sum(-1).sqrt(),
        lambda x: x.max(-1).values,
        lambda x: x.std(-1),
        lambda x: x.softmax(-1),
        lambda x: torch.atan2(x[:, 0], x[:, 1]),
        lambda x: torch.linalg.inv(x[:, :2]),
    ],
)
def test_repairs_kinks_and_undefined_points_pass(func, dtype):
    assert gradcheck(func, positive(2, 3, dtype=dtype), check_special_values=True)
