"""References and wider dtypes as oracles."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradconf import gradcheck, gradgradcheck, report
from tests import kernels
from tests.functions import (
    backward_through,
    counting,
    custom,
    failure_of,
    leaf,
    scaled_gradient,
    sine,
    with_entries,
    wrong_jvp,
)
from tests.random_functions import Case

HALVES = [torch.bfloat16, torch.float16]
DTYPES = [*HALVES, torch.float32, torch.float64]
BF16 = torch.bfloat16
NEAR_ROUNDING = ("small terms dropped", "last key", "tail of the sum")


def each(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=str)


def narrow(*shape, dtype=BF16, seed=0, scale=1):
    return (leaf(*shape, seed=seed).detach() * scale).to(dtype).requires_grad_()


def spoiled(rule):
    """The sine, with `rule` applied to its gradient."""
    return custom(torch.sin, lambda x, g: rule(g * x.cos()))


def only_in(dtype, func):
    def strict(x):
        assert x.dtype == dtype
        return func(x)

    return strict


@each(DTYPES)
def test_kernels_are_told_apart_by_a_reference(dtype):
    for name, fault, kernel, reference, inputs in kernels.trials(dtype, 0):
        if fault is None:
            assert gradcheck(kernel, inputs, reference=reference)
        elif dtype is not BF16 or fault not in NEAR_ROUNDING:
            found = failure_of(kernel, inputs, reference=reference)
            assert found.cause == "wrong_gradient", (name, fault)


def test_kernels_are_told_apart_by_their_float64_version():
    for name, fault, kernel, _, inputs in kernels.trials(BF16, 0):
        if name == "layer_norm" and fault is None:
            assert gradcheck(kernel, inputs)
        elif name == "layer_norm":
            assert failure_of(kernel, inputs).cause == "wrong_gradient", fault


@each(DTYPES)
@pytest.mark.parametrize("scale", [1e-9, 1e-6, 1e-3, 1e3, 1e9])
def test_scale_does_not_matter(dtype, scale):
    if dtype is torch.float16 and not 1e-7 < scale < 1e4:
        return
    x = narrow(9, 7, dtype=dtype)

    def right(x):
        return (x.double().sin() * scale).to(x.dtype)

    def wrong(x):
        return right(scaled_gradient(x, 1.1))

    for options in ({"reference": right}, {}):
        if scale > 1e-6 or dtype is not torch.float16:
            assert gradcheck(right, x, **options)
        assert failure_of(wrong, x, **options).cause in ("wrong_gradient", "precision")


def test_a_gradient_that_underflows_is_judged_with_a_scaled_grad_output():
    def loss(x):
        return (x.float().sin().sum() * 1e-7 + 1).to(x.dtype)

    x = narrow(50, dtype=torch.float16)
    assert gradcheck(loss, x, reference=loss)
    assert (
        failure_of(lambda x: loss(scaled_gradient(x, 1.2)), x, reference=loss).cause
        == "wrong_gradient"
    )


@each(DTYPES)
def test_a_wrong_value_is_a_wrong_output(dtype):
    x = narrow(20, dtype=dtype)
    found = failure_of(lambda x: x.sin() + 0.1, x, reference=torch.sin)
    assert (found.cause, found.output) == ("wrong_output", "output")
    assert failure_of(lambda x: x.sin()[None], x, reference=torch.sin).cause == "wrong_output"
    pair = lambda shift: lambda x: (x.sin(), x.detach().cos() + shift)  # noqa: E731
    assert gradcheck(pair(0), x, reference=pair(0))
    assert failure_of(pair(1), x, reference=pair(0)).output == "output[1]"


def test_a_large_tensor_hides_no_fault_of_a_faint_one():
    def outputs(factor):
        return lambda x: (x.sin(), 1e-9 * scaled_gradient(x, factor).cos())

    def inputs(factor):
        return lambda x, y: x.sin() + 1e-9 * scaled_gradient(y, factor)

    x, y = narrow(20), narrow(20, seed=1)
    assert "output[1]" in str(failure_of(outputs(1.1), x, reference=outputs(1)))
    found = failure_of(inputs(1.1), (x, y), reference=inputs(1), check_backward_ad=False)
    assert "inputs[1]" in str(found)


def test_outputs_are_paired_by_their_keys():
    assert gradcheck(
        lambda x: {"a": x.sin(), "b": x.cos()},
        narrow(5),
        reference=lambda x: {"b": x.cos(), "a": x.sin()},
    )


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ((slice(None), slice(64, 70)), "inputs[0][:, 64:70] (every column from 64)"),
        ((slice(32, 40), slice(None)), "inputs[0][32:40, :] (every row from 32)"),
        ((slice(3, 4), slice(8, 16)), "inputs[0][3, 8:16]\n"),
    ],
)
def test_a_failure_names_the_region(where, text):
    def clear(gradient):
        gradient[where] = 0
        return gradient

    x = narrow(40, 70, scale=0.5)
    found = failure_of(spoiled(clear), (x,), reference=torch.sin)
    assert text in str(found) and "zero there" in str(found)
    assert found.region[0].start == (where[0].start or 0)


def test_a_ragged_region_is_drawn():
    lines = str(failure_of(spoiled(torch.triu), narrow(48, 48), reference=torch.sin)).splitlines()
    drawn = [line.strip() for line in lines if set(line.strip()) <= set("#.")]
    assert [row.count("#") for row in drawn] == sorted({row.count("#") for row in drawn})
    assert len(drawn) == 6


@pytest.mark.parametrize(
    ("rule", "hint"),
    [(torch.neg, "wrong sign"), (lambda g: g * 2, "factor of 2"), (lambda g: g * 0, "everywhere")],
)
def test_hints(rule, hint):
    assert hint in str(failure_of(spoiled(rule), narrow(30), reference=torch.sin))


def test_complex_numbers():
    x = leaf(9, dtype=torch.complex64)
    assert gradcheck(sine, x, reference=torch.sin, check_forward_ad=True)
    rotated = custom(lambda x: 1j * x.real, lambda x, g: g.imag + 0j)
    assert gradcheck(rotated, x, reference=lambda x: 1j * x.real)
    found = failure_of(custom(torch.clone, lambda x, g: g.conj()), x, reference=torch.clone)
    assert "conjugate" in str(found)


def test_one_wrong_entry_in_float64_is_named():
    def dense(x):
        return 100 * x.cumsum(0).sin()

    faulty = with_entries(dense, {(7, 900): 1e-4})
    found = failure_of(faulty, leaf(2000), reference=dense)
    assert (found.output_index, found.input_index, found.numerical) == ((7,), (900,), 0)


@each(DTYPES)
@pytest.mark.parametrize("rule", [torch.abs, lambda g: g * g.count_nonzero() / g.numel()])
def test_a_backward_that_is_not_linear(dtype, rule):
    def total(x):
        return x.sin().sum() if rule is torch.abs else x.sin()

    func = custom(total, lambda x, g: rule(g) * x.cos())
    assert failure_of(func, narrow(30, dtype=dtype), reference=total).cause == "wrong_gradient"


def test_the_first_backward_is_the_one_that_is_compared():
    passes = iter(range(1000))
    func = spoiled(lambda g: g if next(passes) else 2 * g)
    assert not gradcheck(func, narrow(9), reference=torch.sin, raise_exception=False)


@each([torch.float32, torch.float64])
def test_another_algorithm_is_not_accused(dtype):
    x, taps = narrow(300, dtype=dtype), narrow(300, dtype=dtype, seed=1)

    def direct(x, taps):
        return F.conv1d(F.pad(x, (299, 0))[None], taps.flip(0)[None, None])[0]

    def by_fft(x, taps):
        return torch.fft.irfft(torch.fft.rfft(x, 600) * torch.fft.rfft(taps, 600))[:300]

    def in_float32(x, taps):
        return direct(x.float(), taps.float()).to(x.dtype)

    for func, reference in (
        (by_fft, direct),
        (direct, by_fft),
        (in_float32, direct),
        (direct, in_float32),
    ):
        assert gradcheck(func, (x, taps), reference=reference, check_forward_ad=True)


@each(DTYPES)
def test_a_gradient_from_the_saved_output_is_not_accused_where_it_saturates(dtype):
    kernel = kernels.fused(lambda x: F.elu(x), lambda g, y, x: (g * (y + 1).clamp(max=1),))
    for seed in range(5):
        assert gradcheck(kernel, narrow(8, 40, dtype=dtype, seed=seed, scale=4), reference=F.elu)


@each(DTYPES)
def test_a_gradient_that_cancels_to_zero_passes(dtype):
    def centred(x, bias):
        return (x + bias).softmax(0)

    inputs = (narrow(30, 4, dtype=dtype), narrow(4, dtype=dtype))
    assert gradcheck(centred, inputs, reference=lambda x, bias: x.softmax(0))
    assert gradcheck(lambda x, bias: x.softmax(0), inputs, reference=centred)


def test_an_inaccurate_reference_excuses_no_gross_fault():
    def cancelling(x):
        return custom(torch.sin, lambda x, g: (g * x.cos() + 200) - 200)(x)

    assert gradcheck(torch.sin, narrow(99), reference=cancelling)
    assert failure_of(spoiled(lambda g: g * 1.3), narrow(99), reference=cancelling)


def test_surrogates_kinks_and_faint_entries():
    rounded = custom(torch.round, lambda x, g: g)
    assert gradcheck(rounded, leaf(9), reference=lambda x: x + (x.round() - x).detach())
    assert gradcheck(torch.relu, torch.zeros(3, requires_grad=True), reference=F.relu)
    faint = failure_of(
        lambda x: 1e15 + scaled_gradient(x, 2), leaf(9), reference=lambda x: 1e15 + x
    )
    assert faint.cause == "wrong_gradient"


def test_an_algorithm_that_loses_digits_is_not_accused():
    def one_pass(x):
        mean = x.mean(-1, True)
        return (x - mean) * (x.square().mean(-1, True) - mean.square()).rsqrt()

    def two_passes(x):
        return F.layer_norm(x, x.shape[-1:], eps=0)

    x = (narrow(20, 50, dtype=torch.float32) + 40).detach().requires_grad_()
    assert gradcheck(one_pass, x, reference=two_passes)
    wrong = failure_of(lambda x: one_pass(scaled_gradient(x, 1.01)), x, reference=two_passes)
    assert wrong.cause == "wrong_gradient"


def test_the_factor_is_the_tolerance():
    func, x = spoiled(lambda g: g * 1.03), narrow(99)
    assert failure_of(func, x, reference=torch.sin).cause == "wrong_gradient"
    assert gradcheck(func, x, reference=torch.sin, reference_factor=12)


@each(DTYPES)
@pytest.mark.parametrize("reference", [torch.sin, None])
def test_both_modes_and_both_orders(dtype, reference):
    x, options = narrow(12, dtype=dtype), {"reference": reference}
    assert failure_of(wrong_jvp, x, check_forward_ad=True, **options).check == "forward_ad"
    assert gradgradcheck(torch.sin, x, check_fwd_over_rev=True, **options)
    flat = custom(torch.sin, lambda x, g: g * x.detach().cos())
    assert gradcheck(flat, x, **options)
    assert failure_of(flat, x, gradgradcheck, **options).cause == "wrong_gradient"
    assert failure_of(flat, x, check_second_order=True, **options).check == "second_order"


def _layers(dtype):
    torch.manual_seed(0)
    layers = nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(dtype)


@each(HALVES)
@pytest.mark.parametrize("with_reference", [True, False])
def test_every_check_passes_a_right_module(dtype, with_reference):
    module = _layers(dtype)
    reference = copy.deepcopy(module) if with_reference else None
    more = {"check_batched_forward_grad": False, "check_second_order": True, "check_func": True}
    module[3].p = 0.0
    if reference:
        reference[3].p = 0.0
    assert gradcheck(module, narrow(5, 6, dtype=dtype), reference=reference, strict=True, **more)


@each(HALVES)
def test_batched_tangents_in_half_precision(dtype):
    weight = narrow(40, 9, dtype=dtype).detach()
    options = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert gradcheck(lambda x: (x @ weight).softmax(-1), narrow(3, 40, dtype=dtype), **options)


class Scale(nn.Module):
    def __init__(self, forgets_the_weight=False, factor=1):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, dtype=BF16))
        self.kernel = kernels.fused(
            torch.mul,
            lambda g, y, x, w: (g if forgets_the_weight else g * w, factor * (g * x).sum(0)),
        )

    def forward(self, x):
        return self.kernel(x, self.weight)


def test_a_reference_with_copies_of_the_parameters():
    x, reference, options = narrow(5, 8), Scale(), {"check_parameters": True}
    assert gradcheck(Scale(), x, reference=reference, **options)
    found = failure_of(Scale(factor=2), x, reference=reference, **options)
    assert found.input == "func.weight" and "the reference" in str(found)
    assert "jittered" in str(failure_of(Scale(True), x, reference=reference, **options))
    assert reference.weight.eq(1).all() and reference.weight.dtype is BF16
    assert reference.weight.grad is None


def test_a_reference_that_holds_the_parameters_or_only_their_values():
    x, right, wrong = narrow(5, 8), Scale(), Scale(factor=2)
    for module in (right, wrong):
        weight = module.weight
        for held in (weight, weight.detach().clone()):
            options = {"check_parameters": True, "raise_exception": False}
            assert gradcheck(module, x, reference=held.mul, **options) == (module is right)
            assert gradcheck(module, x, reference=lambda x, w=held: x * w, **options) == (
                module is right
            )


def test_a_reference_keeps_its_state():
    module = nn.BatchNorm1d(4).to(BF16)
    reference = copy.deepcopy(module)
    assert gradcheck(module, narrow(9, 4), reference=reference, check_parameters=True)
    assert reference.num_batches_tracked == 0 and not reference.running_mean.any()


@each([BF16, torch.float32])
def test_a_reference_that_takes_no_wider_dtype(dtype):
    x, reference = narrow(40, dtype=dtype), only_in(dtype, torch.sin)
    assert gradcheck(sine, x, reference=reference)
    assert failure_of(spoiled(lambda g: g * 1.1), x, reference=reference).cause == "wrong_gradient"


def test_a_reference_that_cannot_serve():
    with pytest.raises(TypeError, match="reference must be a function"):
        gradcheck(sine, leaf(3), reference=3)
    with pytest.raises(ValueError, match="the reference fails") as caught:
        gradcheck(sine, leaf(3), reference=lambda x, y: x, raise_exception=False)
    assert isinstance(caught.value.__cause__, TypeError)
    not_finite = custom(torch.sin, lambda x, g: g * torch.nan)
    assert failure_of(sine, leaf(3), reference=not_finite).cause == "precision"


@each([BF16, torch.float32])
def test_random_draws_are_shared(dtype):
    def noisy(x):
        return F.dropout(x, 0.3) * torch.rand_like(x) + torch.randn(x.shape).to(x.dtype)

    x = narrow(60, dtype=dtype)
    assert gradcheck(noisy, x) and gradcheck(noisy, x, reference=noisy)
    assert failure_of(noisy, x, reference=F.dropout).cause == "nondeterministic"


@each([BF16, torch.float32])
@pytest.mark.parametrize("drawn", [torch.float32, torch.float64])
def test_a_draw_keeps_the_dtype_that_the_function_chose(dtype, drawn):
    def projected(x, factor=1):
        weights = torch.randn(60, dtype=drawn) + torch.rand_like(x.to(drawn))
        return scaled_gradient(x, factor) * weights.to(x.dtype) * torch.rand(60, dtype=x.dtype)

    x = narrow(60, dtype=dtype)
    assert gradcheck(projected, x, reference=projected)
    assert report(projected, x)["backward_ad"].route == "a wider dtype"
    assert failure_of(lambda x: projected(x, 1.2), x).cause == "wrong_gradient"


@pytest.mark.parametrize("with_reference", [True, False])
def test_autocast(with_reference):
    module, x = _layers(torch.float32), narrow(5, 6, dtype=torch.float32)
    options = {"reference": module if with_reference else None, "check_parameters": True}

    def mixed(x, factor=1):
        with torch.autocast("cpu"):
            return module(scaled_gradient(x, factor)).float()

    assert gradcheck(mixed, x, check_noncontiguous=True, **options)
    assert failure_of(lambda x: mixed(x, 1.1), x, **options).cause == "wrong_gradient"
    with torch.autocast("cpu"):
        assert gradcheck(module, x, **options)


def test_a_cast_that_the_reference_lacks_is_pointed_out():
    def coarse(x):
        return x.bfloat16().sin().float()

    x = narrow(30, dtype=torch.float32)
    assert "only to half precision" in str(failure_of(coarse, x, reference=torch.sin))
    assert gradcheck(coarse, x, reference=coarse) and gradcheck(coarse, x)


def test_the_wider_version_sees_through_casts_and_closures():
    x, weight = narrow(4, 6), narrow(6, 6, seed=1)
    product = kernels.fused(torch.mm, lambda g, y, x, w: (g @ w.T, x.T @ g))
    assert gradcheck(lambda x: product(x.bfloat16(), weight).tanh(), x)
    assert gradcheck(lambda x, _: (x @ weight).tanh(), (x, weight), check_forward_ad=True)
    wrong = failure_of(lambda x: scaled_gradient(x, 1.01).bfloat16() @ weight, x)
    assert wrong.cause == "wrong_gradient" and "float64 version" in str(wrong)


def test_a_branch_on_the_dtype_accuses_only_the_branch_that_was_asked_for():
    def branching(half, wide):
        return lambda x: half(x) if x.dtype is BF16 else wide(x)

    x, wrong = narrow(30), spoiled(lambda g: g * 1.1)
    assert failure_of(branching(wrong, sine), x).cause == "wrong_gradient"
    for wide in (wrong, torch.cos):
        found = failure_of(branching(sine, wide), x)
        assert found.cause == "precision" and "reference=" in str(found)


def test_compiled_code_that_takes_float64_and_computes_in_float32():
    numpy = pytest.importorskip("numpy")

    def unseen(x):
        values = x.detach().to(torch.promote_types(x.dtype, torch.float32)).numpy()
        powers = numpy.exp(values.astype("float32"))
        return torch.from_numpy((powers / powers.sum(-1, keepdims=True)).astype(values.dtype))

    def kernel(factor, shift=0):
        softmax = kernels.fused(unseen, lambda g, y, x: (factor * y * (g - (g * y).sum(-1, True)),))
        return lambda x: softmax(x) + shift

    assert gradcheck(kernel(1), narrow(5, 37, dtype=torch.float16))
    assert failure_of(kernel(1.1), narrow(5, 37, dtype=torch.float16)).cause == "wrong_gradient"
    assert gradcheck(kernel(1, 1e6), narrow(2, 5, dtype=torch.float32))
    assert failure_of(kernel(1.1, 1e6), narrow(2, 5, dtype=torch.float32))


def test_without_a_wider_version():
    found = failure_of(only_in(BF16, sine), narrow(9))
    assert found.cause == "precision" and "reference=" in str(found)
    assert gradcheck(only_in(BF16, sine), narrow(9), reference=torch.sin)


def test_float32_that_stays_in_torch_passes_in_few_evaluations():
    counted = counting(sine)
    assert gradcheck(counted, narrow(1000, dtype=torch.float32))
    assert counted.calls <= 20


def test_float32_that_leaves_torch_is_widened_only_where_it_decides_nothing():
    seen = {}
    x = narrow(9, dtype=torch.float32)
    assert gradcheck(lambda x: (seen.update({x.dtype: x.data_ptr()}), x.sin())[1], x)
    assert [*seen] == [torch.float32]
    assert gradcheck(lambda x: 1e6 + x.sin(), x, check_nonzero_grad=True)
    assert failure_of(lambda x: 1e6 + scaled_gradient(x, 1.1), x).cause == "wrong_gradient"
    assert failure_of(only_in(torch.float32, lambda x: 1e6 + x.sin()), x).cause == "precision"


def test_a_slope_that_the_dtype_cannot_hold_is_no_fault():
    x = torch.tensor([1e-3, 1], dtype=torch.float16, requires_grad=True)
    found = failure_of(torch.digamma, x)
    assert found.cause == "precision" and "overflow" in str(found)


def test_a_nan_gradient_that_only_half_precision_has():
    softplus = custom(F.softplus, lambda x, g: g * x.exp() / (1 + x.exp()))
    found = failure_of(softplus, narrow(40, dtype=torch.float16, scale=8))
    assert found.cause == "wrong_gradient"


@pytest.mark.parametrize("func", [lambda x: x.sort().values, lambda x: x.view(-1, 50).amax(1)])
def test_ties_that_come_from_rounding_pass(func):
    assert gradcheck(func, narrow(400))
    assert (
        failure_of(lambda x: func(scaled_gradient(x, 1.1)), narrow(400)).cause == "wrong_gradient"
    )


def test_units_that_rounding_switches_off_are_no_fault():
    for seed in range(6):
        sizes = (12, 24), (24, 40), (40, 40)
        inputs = [narrow(*size, seed=3 * seed + n, scale=0.5) for n, size in enumerate(sizes)]
        assert gradcheck(lambda x, a, b: ((x @ a).relu() @ b).relu(), inputs)


def test_a_transformer_layer_whose_units_flip():
    for seed in range(3):
        torch.manual_seed(seed)
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0).to(BF16)
        assert gradcheck(layer, narrow(7, 2, 16, seed=seed), check_parameters=True)


def test_sparse_inputs():
    x = torch.eye(3).to_sparse().requires_grad_()
    assert gradcheck(lambda x: x.to_dense() * 2, x, reference=lambda x: 2 * x.to_dense())
    assert failure_of(lambda x: x.to_dense() * 2, x, reference=lambda x: x.to_dense())


@pytest.mark.parametrize("reference", [lambda x: x.softmax(0).sum(), None])
def test_nonzero_grad(reference):
    options = {"reference": reference, "check_nonzero_grad": True}
    assert failure_of(lambda x: x.softmax(0).sum(), narrow(9), **options).cause == "vacuous"


def test_a_reference_costs_one_evaluation():
    func, reference = counting(kernels.swiglu_kernel(None, BF16)), counting(kernels.swiglu)
    assert gradcheck(func, (narrow(9, 9), narrow(9, 9, seed=1)), reference=reference)
    assert func.calls <= 2 and reference.calls == 1


@each([BF16, torch.float64])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: (x.sin(), (x * 2).detach()),
        lambda x: (x.sin(), None),
        lambda x: {"sine": x.sin(), "double": (x * 2).detach()},
    ],
)
def test_an_output_may_not_lose_the_gradient_that_the_reference_gives_it(kernel, dtype):
    x = narrow(4, 8, dtype=dtype)
    found = failure_of(kernel, x, reference=lambda x: (x.sin(), x * 2))
    assert (found.cause, found.output, found.region) == ("wrong_gradient", "output[1]", None)
    assert gradcheck(kernel, x, reference=lambda x: (x.sin(), (x * 2).detach()))


def test_an_output_whose_gradient_is_zero_may_be_detached():
    reference = lambda x: (x.sin(), x.round())  # noqa: E731
    assert gradcheck(lambda x: (x.sin(), x.detach().round()), leaf(5), reference=reference)
    assert gradcheck(torch.sin, leaf(5), reference=lambda x: (x.sin(), x * 2))


@pytest.mark.parametrize("mean", [20, 50, 100, 200])
@pytest.mark.parametrize("terms", [(1, 1), (1, 0), (0, 1)])
def test_curvature_at_a_large_mean_excuses_no_missing_term(mean, terms):
    def norm(x):
        return F.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)

    def backward(x, g):
        y, g = norm(x.float()), g.float()
        parts = g.mean(-1, True), y * (g * y).mean(-1, True)
        spread = (x.float().var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return ((g - terms[0] * parts[0] - terms[1] * parts[1]) / spread).to(x.dtype)

    x = (narrow(8, 64).detach() + mean).requires_grad_()
    assert gradcheck(custom(norm, backward), x, reference=norm, raise_exception=False) == all(terms)


@pytest.mark.parametrize("options", [{}, {"check_backward_ad": False, "check_forward_ad": True}])
def test_two_ways_to_break_a_tie_are_a_kink(options):
    x = torch.tensor([[1, 3, 3, 3], [0, 0, -1, -2], [4, 1, 2, -4]], dtype=BF16, requires_grad=True)
    for kernel, reference in [
        (lambda x: x.max(-1)[0], lambda x: x.amax(-1)),
        (lambda x: x[2].abs().max(-1)[0], lambda x: x[2].abs().amax(-1)),
    ]:
        assert failure_of(kernel, x, reference=reference, **options).cause == "kink"


def test_ties_hide_no_fault():
    x = torch.tensor([[1, 3, 3], [2, 0, 1]], dtype=BF16, requires_grad=True)
    to_each = custom(lambda x: x.amax(-1, True), lambda x, g: g * (x == x.amax(-1, True)))
    assert failure_of(to_each, x, reference=lambda x: x.amax(-1, True)).cause == "wrong_gradient"
    equal = torch.ones(6, dtype=BF16, requires_grad=True)
    halved = custom(lambda x: x - x.mean(), lambda x, g: (g - g.mean()) / 2)
    assert failure_of(halved, equal, reference=lambda x: x - x.mean()).cause == "wrong_gradient"


def test_float64_shows_a_dropped_path_that_is_under_the_noise_of_float32():
    inputs = narrow(2000, dtype=torch.float32), narrow(3, dtype=torch.float32)
    error = failure_of(lambda x, b: x.square().sum() + 1e-4 * b.detach().square().sum(), inputs)
    assert (error.cause, error.input) == ("wrong_gradient", "inputs[1]")


def test_float64_shows_a_gross_entry_that_is_under_the_rounding_of_float32():
    factors = torch.ones(8192)
    factors[77] = -1
    x = narrow(8192, dtype=torch.float32)
    error = failure_of(lambda x: backward_through(factors.mul)(x).sin() + 3e4, x)
    assert (error.cause, error.input_index) == ("wrong_gradient", (77,))


def test_float32_accuses_no_entry_that_float64_shows_to_lie_among_kinks():
    x = leaf(16384).detach().float().requires_grad_()
    assert failure_of(lambda x: x.sin().sort().values * 3, x).cause == "kink"


def test_a_loud_entry_hides_no_faint_one_from_a_reference_in_float64():
    def steep(x):
        return (5 * x).exp()

    x = torch.linspace(-1.6, 3.4, 64, dtype=torch.float64, requires_grad=True)
    error = failure_of(lambda x: steep(scaled_gradient(x, x > -1.55)), x, reference=steep)
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (lambda: torch.nn.Conv2d(3, 3, 3), (2, 3, 6, 6)),
        (lambda: torch.nn.GRU(8, 8), (3, 2, 8)),
        (torch.nn.PReLU, (3, 8)),
    ],
)
def test_modules_that_compare_dtypes_are_widened(module, shape):
    torch.manual_seed(0)
    layer, x = module().to(BF16), narrow(*shape)
    assert gradcheck(layer, x)
    assert failure_of(lambda x: layer(scaled_gradient(x, 1.25)), x).cause == "wrong_gradient"


def test_a_loop_that_waits_for_the_last_digits_of_float64_ends():
    case = Case.draw(100168)
    assert "fixed point" in case.stages and case.verdict(faulty=False) == "pass"
