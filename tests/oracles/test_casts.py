"""Terms that are rounded inside a function stand still at small steps."""

import pytest
import torch

from gradconf import gradcheck
from tests.functions import counting, decided, failure_of, leaf, only_narrow, scaled_gradient


def _through_a_buffer(x, dtype):
    buffer = torch.zeros(x.shape, dtype=dtype)
    buffer[:] = x
    return buffer


CASTS = {
    "to": lambda x, dtype: x.to(dtype),
    "copy_": lambda x, dtype: torch.zeros(x.shape, dtype=dtype).copy_(x),
    "setitem": _through_a_buffer,
    "dtype=": lambda x, dtype: x[..., None].sum(-1, dtype=dtype),
    "of a softmax": lambda x, dtype: (len(x) * x.softmax(0)).to(dtype),
}


@pytest.mark.parametrize("size", [2, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cast", CASTS)
def test_a_missing_term_never_passes_and_its_twin_is_never_accused(cast, dtype, size):
    def gate(x):
        return CASTS[cast](x, dtype).sigmoid()

    x = leaf(size)
    missing = failure_of(lambda x: x * gate(x.detach()), x)
    assert missing.cause in ("wrong_gradient", "precision")[: 1 if dtype == torch.float32 else 2]
    verdict = decided(lambda x: x * gate(x), x)
    assert verdict.passed or (dtype != torch.float32 and verdict.shown.name == "IMPRECISE")


@pytest.mark.parametrize("mode", [{}, {"check_backward_ad": False}])
def test_a_large_function_with_a_float32_term(mode):
    assert gradcheck(lambda x: x.float().sin().double(), leaf(20_000), **mode)
    error = failure_of(lambda x: x * x.detach().float().tanh(), leaf(20_000), **mode)
    assert error.cause == "wrong_gradient"


def test_a_set_step_that_the_term_does_not_feel_passes_nothing():
    def missing(x):
        return x * x.detach().half().sigmoid()

    assert failure_of(missing, leaf(3), eps=1e-6).cause == "precision"
    assert failure_of(missing, leaf(3), eps=1e-2, atol=1e-2).cause in (
        "precision",
        "wrong_gradient",
    )


def test_precision_names_the_inner_dtype():
    assert "rounded to bfloat16" in str(failure_of(lambda x: x.bfloat16().double().sin(), leaf(3)))


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_a_gradient_out_of_the_range_of_float16_is_no_bug_of_the_formula(scale):
    error = failure_of(lambda x: scale * x * x.half().sigmoid().double(), leaf(8))
    assert error.cause == "precision" and "float16" in str(error)


@pytest.mark.parametrize(
    "func",
    [
        lambda x: x.sin() * torch.linspace(1, 2, 30, dtype=torch.float64).half(),
        lambda x: x.sin() * (x.bfloat16() > 0),
        lambda x: x.sin() + 10 + 1e-9 * x.float(),
    ],
)
def test_a_cast_that_does_not_move_the_outputs_costs_no_sharpness(func):
    assert decided(func, leaf(30)).shown.name == "PROVEN"
    assert decided(func, leaf(30)).route == "probes"


def test_a_function_without_casts_pays_no_evaluation():
    assert gradcheck(counted := counting(torch.sin), leaf(30)) and counted.calls == 5


def test_a_cast_under_vmap():
    error = failure_of(torch.vmap(lambda x: x * x.detach().float().sigmoid()), leaf(3, 4))
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("widen", [torch.Tensor.double, torch.Tensor.positive])
def test_a_flat_rounded_term_of_a_small_input_is_seen(widen, dtype):
    def func(x):
        return x * widen(x.detach().to(dtype).sigmoid())

    assert not gradcheck(func, leaf(1).detach().fill_(0.05).requires_grad_(), raise_exception=False)


def test_a_half_precision_term_hides_no_doubled_entry_among_many():
    factors = torch.ones(3000)
    factors[-1] = 2
    gated = only_narrow(lambda x: (scaled_gradient(x, factors) * x.bfloat16().sigmoid()).log())
    x = leaf(3000, dtype=torch.float32).detach().tanh().add(3).requires_grad_()
    assert not gradcheck(gated, x, raise_exception=False)
