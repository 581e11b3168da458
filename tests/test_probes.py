import io
import itertools
import math
import random

import pytest
import torch

import gradconf
from gradconf import gradcheck, gradgradcheck
from gradconf.function.draws import Draws
from gradconf.jacobian import bound, progress
from tests.benchmarks.faults import KINDS, plant
from tests.benchmarks.workloads import WORKLOADS
from tests.functions import (
    counting,
    custom,
    failure_of,
    leaf,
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
    assert right.calls <= 5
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


def test_an_error_within_rtol_passes_but_hides_no_fault():
    def rough(x):
        return scaled_gradient(x, 1.0005).sin()

    assert gradcheck(rough, leaf(200))
    error = failure_of(with_entries(rough, {(3, 150): 3e-5}), leaf(200))
    assert (error.output_index, error.input_index) == ((3,), (150,))


def test_an_undecided_check_past_the_limit_is_refused_even_without_raising():
    def rough(x):
        return scaled_gradient(x, 1.0005).sin()

    error = failure_of(rough, leaf(20_000), raise_exception=False)
    assert error.cause == "too_large"
    assert "400,000,000" in str(error) and "max_jacobian_entries=67,108,864" in str(error)
    assert gradcheck(rough, leaf(20_000), fast_mode=True)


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
        gradcheck(lambda x: scaled_gradient(x, 1.0005), leaf(40))
        assert ("full Jacobian" in stream.getvalue()) == is_terminal


def test_probe_values_have_random_signs_and_stay_clear_of_zero():
    values = Draws(torch.device("cpu")).vector(400_000)
    assert values.abs().min() >= 0.5 and values.abs().max() <= 1
    assert abs(values.mean()) < 0.005 and abs(values.abs().mean() - 0.75) < 0.002


CANCELLING = {
    "pair in a row": [[1, -1]],
    "pair in a column": [[1], [-1]],
    "checkerboard": [[1, -1], [-1, 1]],
    "antisymmetric": [[0, 1], [-1, 0]],
    "diagonal": [[1, 0], [0, -1]],
    "small helpers": [[1, 0.5, 0.5], [-1, -0.5, -0.5]],
}


@pytest.mark.parametrize("name", CANCELLING)
def test_one_probe_misses_cancelling_errors_no_more_often_than_the_bound(name):
    errors, trials = torch.tensor(CANCELLING[name], dtype=torch.float64), 400_000
    draws = Draws(torch.device("cpu"))
    v, u = (draws.vector(trials * side).view(trials, side) for side in errors.shape)
    residuals = ((v @ errors) * u).sum(1).abs()
    for residual in (0, 1e-4, 1e-3, 1e-2, 0.1):
        assert (residuals <= residual).double().mean() <= bound.chance(residual, 1.0)


def test_stopping_early_keeps_the_miss_rate(monkeypatch):
    """Chances are uniform at worst. A rate that a simulation can see stands in for 1e-6."""
    monkeypatch.setattr(bound, "MISS", 0.02)
    generator, misses = random.Random(0), 0
    for _ in range(3000):
        evidence = bound.Evidence()
        for _ in range(12):
            evidence.add(generator.random())
        misses += evidence.is_enough
    assert 0 < misses <= 0.02 * 3000


def test_two_quiet_probes_are_enough_and_one_never_is():
    evidence = bound.Evidence()
    for expected in (False, True):
        evidence.add(bound.chance(1e-11, 1e-5))
        assert evidence.is_enough == expected
    assert bound.chance(math.nan, 1e-5) == bound.chance(0, 0) == 1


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
