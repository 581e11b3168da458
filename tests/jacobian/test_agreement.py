"""The rule for one tensor, and the measurements of rounding behind it."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from gradconf import gradcheck
from gradconf.jacobian.agreement import Agreement
from gradconf.oracles.rounding import grade_of
from tests.functions import counting, custom, failure_of
from tests.kernels import fused
from tests.test_twins import BF16, HALVES, each, narrow, spoiled


def truncated(values, dtype):
    nearest = values.to(dtype)
    smaller = nearest.nextafter(torch.zeros_like(nearest))
    return nearest.where(nearest.abs() <= values.abs(), smaller).to(values.dtype)


def sine_with(rule):
    return fused(torch.sin, lambda g, y, x: (rule(g * x.cos()),))


def test_a_common_factor_of_one_percent_shows_in_bfloat16_but_two_truncations_do_not():
    x = narrow(40, 50)
    found = failure_of(sine_with(lambda g: g * 1.01), x, reference=torch.sin)
    assert "constant factor of 1.01" in str(found)
    twice = sine_with(lambda g: truncated(truncated(g * 3, BF16) / 3, BF16))
    assert gradcheck(twice, x, reference=torch.sin)


@each(HALVES)
def test_a_kernel_may_read_its_truncated_output_only_if_it_truncates(dtype):
    def total(x):
        return x.logsumexp(-1, True)

    def kernel(stored, read):
        return fused(lambda x: stored(total(x)), lambda g, y, x: (g * (x - read(total(x))).exp(),))

    x, cut = (
        (narrow(200, 30, dtype=dtype) + 5).detach().requires_grad_(),
        lambda t: truncated(t, dtype),
    )
    assert gradcheck(kernel(cut, cut), x, reference=total)
    assert failure_of(kernel(torch.clone, cut), x, reference=total).cause == "wrong_gradient"
    tripled = kernel(cut, lambda t: t - 1)
    assert failure_of(tripled, x, reference=total).cause == "wrong_gradient"


@pytest.mark.parametrize("scale", [1e-200, 1e-100, 1e100, 1e200])
def test_errors_are_weighed_at_the_ends_of_float64(scale):
    def reference(x):
        return F.layer_norm(x + 1e4, x.shape[-1:]) * scale

    def kernel(factor):
        return lambda x: reference(custom(torch.clone, lambda x, g: g * factor)(x))

    x = narrow(4, 30, dtype=torch.float64)
    assert gradcheck(lambda x: F.layer_norm(x, (30,)) * scale, x, reference=reference)
    assert failure_of(kernel(1.01), x, reference=reference).cause == "wrong_gradient"


def test_the_last_element_of_a_large_tensor_is_looked_at():
    def clear(gradient):
        gradient[-1, -1] = 0
        return gradient

    found = failure_of(spoiled(clear), narrow(300, 300, scale=0.3), reference=torch.sin)
    assert found.input_index == (299, 299)


def test_a_function_may_return_its_workspace():
    spaces = {}

    def backward(x, g):
        return spaces.setdefault(g.dtype, torch.empty_like(g)).copy_(
            (g + 3) * x.cos() - 3 * x.cos()
        )

    assert gradcheck(custom(torch.sin, backward), narrow(50))


def test_a_sum_of_rounded_terms_needs_no_measuring_and_hides_no_lost_element():
    def kernel(kept):
        return fused(torch.mul, lambda g, y, x, w: (g * w, (g * x).to(BF16).float().sum(0) * kept))

    inputs, reference = (narrow(300, 200), narrow(200)), counting(torch.mul)
    assert gradcheck(kernel(1), inputs, reference=reference, check_undefined_grad=False)
    assert reference.calls == 1
    assert failure_of(kernel(torch.arange(200) != 7), inputs, reference=reference).input_index == (
        7,
    )


def _sampling(mode):
    def sample(image, grid):
        return F.grid_sample(image, grid, mode, align_corners=False)

    return sample


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch 2.4 cannot sample in bfloat16")
def test_what_torchs_own_operators_lose_is_no_accusation():
    image = narrow(1, 2, 5, 5)
    points = torch.tensor([[[[-1e-4, 0.3], [0.5, 0.1]]]], dtype=BF16, requires_grad=True)
    found = failure_of(_sampling("bilinear"), (image, points))
    assert found.cause == "precision" and "torch's own bfloat16 operators" in str(found)
    points = narrow(1, 9, 9, 2, scale=0.5).detach()
    assert gradcheck(_sampling("bicubic"), (image, points))
    in_half = custom(torch.clone, lambda x, g: g * (1.2 if g.dtype is BF16 else 1))
    wrong = failure_of(lambda x: _sampling("bicubic")(in_half(x), points), image)
    assert wrong.cause == "wrong_gradient"


def test_a_gradient_under_float16s_range_passes_only_by_its_wider_version():
    x = torch.tensor([5.0, 6.0], dtype=torch.float16, requires_grad=True)
    assert gradcheck(torch.erfc, x)
    doubled = custom(torch.erfc, lambda x, g: -4 / torch.pi**0.5 * (-x * x).exp() * g)
    assert failure_of(doubled, x).cause == "wrong_gradient"
    assert failure_of(doubled, x, reference=torch.erfc).cause == "precision"


def test_a_value_that_is_nan_in_any_dtype_accuses_no_gradient():
    assert failure_of(lambda x: (-2.0) ** x, narrow(5)).cause != "wrong_gradient"


def test_the_usual_case_is_decided_in_chunks_that_fit_the_cache():
    sizes = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.max:
                sizes.append(args[0].numel())
            return func(*args, **kwargs or {})

    true = torch.ones(2**20, dtype=torch.float64)
    with Recording():
        assert Agreement(true.to(BF16), true, BF16, grade_of(BF16), 3).is_plain()
    assert sum(sizes) == len(true) and 2**13 <= max(sizes) <= 2**18


def test_a_gradient_that_is_nan_since_only_float16_overflows_is_wrong():
    x = torch.tensor([1.0, 15.0], dtype=torch.float16, requires_grad=True)
    assert failure_of(lambda x: x.exp().log1p(), x).cause == "wrong_gradient"
