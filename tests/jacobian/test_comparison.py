import io
import itertools
import random

import pytest
import torch

import gradconf
from gradconf import gradcheck, gradgradcheck
from gradconf.jacobian import progress
from tests.benchmarks.faults import KINDS, plant
from tests.benchmarks.workloads import WORKLOADS
from tests.functions import (
    counting,
    custom,
    decided,
    failure_of,
    leaf,
    leaf_of,
    only_narrow,
    scaled_gradient,
    sine,
    with_entries,
    wrong_sine,
)

HARD = {
    "tan": lambda n: (torch.tan, (leaf(n),)),
    "polygamma": lambda n: (lambda x: torch.polygamma(1, x), (leaf(n),)),
    "ill_conditioned": lambda n: (torch.linalg.solve, (leaf(48, 48), leaf(48, 2, seed=1))),
    "loss": lambda n: (lambda x: x.relu().sum(), (leaf(n),)),
}


@pytest.mark.parametrize("name", [*WORKLOADS, *HARD])
def test_everyday_functions_are_decided_without_the_jacobian(name):
    assert gradcheck(*(WORKLOADS | HARD)[name](20_000), max_jacobian_entries=0)


@gradconf.slow
@pytest.mark.parametrize("name", ["relu", "sort", "relu_network", "cumsum"])
def test_kinks_and_noise_are_decided_at_a_large_size(name):
    assert gradcheck(*WORKLOADS[name](150_000), check_forward_ad=True)


@pytest.mark.parametrize("fast_mode", [False, True])
@pytest.mark.parametrize("size", [10, 300, 20_000])
@pytest.mark.parametrize("kind", KINDS)
def test_planted_faults_are_caught_and_located(kind, size, fast_mode):
    fault = plant(kind, size, random.Random(f"{kind}{size}{fast_mode}"))
    error = failure_of(fault.func, fault.inputs, fast_mode=fast_mode, **fault.options)
    assert fault.is_named_by(error)


@pytest.mark.parametrize("name", ["relu", "sort", "cumsum", "tanh"])
@pytest.mark.parametrize("seed", range(3))
def test_a_faint_entry_is_found_among_kinks_and_noise(name, seed):
    func, inputs = WORKLOADS[name](30_000)
    column, row = sorted(random.Random(seed).sample(range(30_000), 2), reverse=True)
    error = failure_of(with_entries(func, {(row, column): 2e-5}), inputs)
    assert (error.cause, error.output_index, error.input_index) == (
        "wrong_gradient",
        (row,),
        (column,),
    )


@pytest.mark.parametrize("func", [lambda x: (3 * x).exp(), lambda x: x.relu().sum(0, keepdim=True)])
def test_a_faint_entry_is_found_in_a_loud_row(func):
    x = leaf(100_000)
    row, column = int(func(x).argmax()), int(x.argmin())
    assert failure_of(with_entries(func, {(row, column): 2e-5}), x).input_index == (column,)


def test_a_failure_has_the_documented_fields_and_message():
    x, weight = leaf(4, 20), leaf(20, seed=1)
    faulty = with_entries(lambda w: x.detach() * w, {(77, 17): 0.5})
    error = failure_of(lambda _, held: faulty(held["weight"]), (None, {"weight": weight}))
    assert (error.check, error.cause) == ("backward_ad", "wrong_gradient")
    assert (error.output, error.output_index) == ("output", (3, 17))
    assert (error.input, error.input_index) == ('inputs[1]["weight"]', (17,))
    assert error.numerical == pytest.approx(x[3, 17].item())
    assert error.analytical == pytest.approx(x[3, 17].item() + 0.5)
    assert str(error).startswith(
        'backward_ad: wrong gradient of output[3, 17] with respect to inputs[1]["weight"][17]\n'
    )
    assert "difference 5.0e-01, allowed" in str(error)


def test_evaluations_are_few_for_a_pass_and_logarithmic_for_a_failure():
    right = counting(sine)
    gradcheck(right, leaf(50))
    assert right.calls <= 6
    wrong = counting(with_entries(torch.sin, {(5, 40_000): 1.0}))
    failure_of(wrong, leaf(50_000))
    assert wrong.calls < 400


def test_outputs_are_probed_one_at_a_time():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            return None if first is None else 2 * first + 3 * (0 if second is None else second)

    assert failure_of(Pair.apply, leaf(200)).output == "output[1]"


@pytest.mark.parametrize("size", [30, 20_000])
@pytest.mark.parametrize("mode", ["backward_ad", "forward_ad"])
def test_a_shortcut_for_zeros_is_reached(size, mode):
    def shortcut(x, g):
        return g * x.cos() * (2 if (g == 0).sum() == size - 1 else 1)

    def plain(x, g):
        return g * x.cos()

    rules = (shortcut, plain) if mode == "backward_ad" else (plain, shortcut)
    error = failure_of(custom(torch.sin, *rules), leaf(size), check_forward_ad=True)
    assert (error.check, error.cause) == (mode, "wrong_gradient")


def _rough(x):
    """Its gradient is off by up to half of rtol, and by another share in each entry."""
    return scaled_gradient(x, 1 + 5e-4 * (7 * x.detach()).sin()).sin()


def _in_float32(x):
    return custom(torch.clone, lambda x, g: g.float().double())(x).sin()


ROUTES = {
    "smooth": (sine, 50, "probes", "PROVEN", 5),
    "smooth and large": (sine, 100_000, "probes", "PROVEN", 12),
    "large values": (lambda x: x.sin() + 1e2, 3000, "probes", "PROVEN", 16),
    "cancelling terms": (lambda x: x.sin() + 1e3 - 1e3, 3000, "probes", "PROVEN", 24),
    "curved": (lambda x: (100 * x).sin(), 3000, "probes", "PROVEN", 24),
    "some kinks": (
        lambda x: (x * 1e2).remainder(1).sub(0.5).abs() / 1e2,
        3000,
        "probes",
        "PROVEN",
        40,
    ),
    "mean loss": (lambda x: x.square().mean(), 100_000, "probes", "PROVEN", 28),
    "one element": (sine, 1, "the full Jacobian", "PROVEN", 3),
    "one factor": (
        lambda x: scaled_gradient(x, 1.0005).sin(),
        20_000,
        "probes within the tolerance",
        "PROVEN",
        20,
    ),
    "rounded gradient of a loss": (
        lambda x: _in_float32(x).sum(),
        100_000,
        "probes within the tolerance",
        "PROVEN",
        160,
    ),
    "rounded gradient": (_in_float32, 20_000, "groups of inputs", "WITHIN_NOISE", 300),
    "loud": (lambda x: 1e9 * x.sin(), 20_000, "groups of inputs", "WITHIN_NOISE", 150),
    "loud and small": (lambda x: 1e9 * x.sin(), 400, "the full Jacobian", "PROVEN", 1000),
    "rough": (_rough, 40, "the full Jacobian", "PROVEN", 110),
    "rough and large": (_rough, 20_000, "groups of inputs", "TOO_LARGE", 900),
    "no elements": (sine, 0, "no entries", "PROVEN", 0),
}


@pytest.mark.parametrize("name", ROUTES)
def test_which_route_decides_and_at_what_cost(name):
    func, size, route, shown, most = ROUTES[name]
    verdict = decided(func, leaf(size))
    assert (verdict.route, verdict.shown.name) == (route, shown)
    assert verdict.evaluations <= most


def test_ladders_prove_what_no_single_step_suits():
    x = leaf(600).detach()
    x[0] = 0.5 + 1e-10
    verdict = decided(lambda x: (x - 0.5).abs(), x.requires_grad_())
    assert (verdict.route, verdict.shown.name) == ("ladders of steps", "PROVEN")
    assert verdict.evaluations < 300


def test_a_well_resolved_float32_function_needs_no_groups():
    verdict = decided(only_narrow(sine), leaf(500, dtype=torch.float32))
    assert (verdict.route, verdict.shown.name) == ("ladders of steps", "WITHIN_NOISE")
    assert verdict.evaluations <= 48


@pytest.mark.parametrize("func", [_rough, lambda x: scaled_gradient(x, 1.0005).sin()])
@pytest.mark.parametrize("fast_mode", [False, True])
def test_an_error_within_rtol_passes_but_hides_no_fault(func, fast_mode):
    assert gradcheck(func, leaf(200), fast_mode=fast_mode)
    error = failure_of(with_entries(func, {(3, 150): 3e-5}), leaf(200), fast_mode=fast_mode)
    assert (error.output_index, error.input_index) == ((3,), (150,))


def test_weights_from_the_tolerance_hide_no_fault():
    x = leaf(20_000)
    column = int(x.detach().cos().argmax())
    faulty = with_entries(lambda x: _in_float32(x).sum(0, keepdim=True), {(0, column): 2.1e-3})
    assert failure_of(faulty, x).input_index == (column,)


def test_an_undecided_check_past_a_limit_is_refused_even_without_raising():
    error = failure_of(_rough, leaf(20_000), raise_exception=False)
    assert error.cause == "too_large"
    assert "400,000,000" in str(error) and "max_jacobian_entries=67,108,864" in str(error)
    assert gradcheck(_rough, leaf(20_000), fast_mode=True)
    loss = counting(lambda x: _rough(x).sum())
    assert "max_passes=65,536" in str(failure_of(loss, leaf(40_000)))
    assert loss.calls < 1500
    assert failure_of(_rough, leaf(40), max_passes=100).cause == "too_large"


def test_fast_mode_builds_no_large_jacobian():
    assert decided(_rough, leaf(2000), fast_mode=True).evaluations < 900


@pytest.mark.parametrize("mode", [{}, {"check_backward_ad": False}])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_outputs_that_are_a_constant_infinity_are_left_out(dtype, mode):
    mask = torch.zeros(4, 6, dtype=dtype).masked_fill(torch.eye(4, 6).bool(), -torch.inf)
    x = leaf(4, 6, dtype=dtype)
    assert gradcheck(lambda x: x.sin() + mask, x, **mode)
    error = failure_of(lambda x: scaled_gradient(x, 1.1).sin() + mask, x, **mode)
    assert error.cause == "wrong_gradient"
    pole = x[0, 0].item()
    for func in (lambda x: x + torch.inf, lambda x: (x - pole).reciprocal()):
        assert failure_of(func, x, **mode).cause == "precision"
    assert failure_of(lambda x: x.exp() * x, leaf_of([1, 1000], dtype)).cause == "precision"


def test_fast_mode_sees_a_zero_gradient_on_a_large_tensor():
    error = failure_of(lambda x: scaled_gradient(x, 0), leaf(100_000), fast_mode=True)
    assert error.cause == "wrong_gradient"


@pytest.mark.parametrize("size", [2, 5, 60])
def test_no_step_hides_a_dropped_gradient_behind_float32(size):
    error = failure_of(lambda x: x.detach().float().double() + 0 * x, leaf(size))
    assert error.cause == "wrong_gradient"


def test_without_probes_torch_decides_and_the_failure_has_the_same_form():
    counted = counting(sine)
    assert gradcheck(counted, leaf(30), use_probes=False, check_forward_ad=True)
    assert counted.calls > 60
    assert failure_of(wrong_sine, leaf(30), use_probes=False).input == "inputs"
    near_kink = torch.tensor([1e-7], dtype=torch.float64, requires_grad=True)
    assert failure_of(torch.relu, near_kink, use_probes=False).cause == "precision"


def test_second_order_faults_are_located():
    func = custom(torch.sin, lambda x, g: g * with_entries(torch.cos, {(700, 9): 1.0})(x))
    error = failure_of(func, (leaf(1000),), gradgradcheck)
    assert (error.output, error.output_index) == ("grad(inputs[0])", (700,))
    assert (error.input, error.input_index) == ("inputs[0]", (9,))


def test_a_long_fallback_shows_progress_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 0)
    for is_terminal in (True, False):
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr("sys.stderr", stream)
        gradcheck(_rough, leaf(40))
        assert ("full Jacobian" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize("seed", range(40))
def test_verdicts_equal_those_of_full_mode_on_random_maps(seed):
    generator = random.Random(seed)
    dtype = generator.choice([torch.float64, torch.complex128])
    height, width = generator.randint(1, 12), generator.randint(1, 12)
    matrix = leaf(height, width, seed=seed, dtype=dtype).detach()
    cells = generator.sample(list(itertools.product(range(height), range(width))), 1)
    entries = {cell: 10 ** generator.uniform(-7, -1) for cell in cells}
    func = with_entries(lambda x: (matrix @ x / 4).sin(), entries, reverse=seed % 3 > 0)
    x, options = leaf(width, dtype=dtype), {"check_forward_ad": True, "raise_exception": False}
    expected = torch.autograd.gradcheck(func, x, **options)  # noqa: GC001
    assert gradcheck(func, x, **options) == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_inputs_are_checked_and_their_generator_is_restored():
    x = leaf(5000, device="cuda")
    state = torch.cuda.get_rng_state()
    assert gradcheck(lambda x: torch.dropout(x.sin(), 0.5, True), x)
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert failure_of(wrong_sine, x).cause == "wrong_gradient"
