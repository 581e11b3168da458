"""The steps that probes take, seen in what a pass costs and in what it still catches."""

import pytest
import torch

from gradconf import gradcheck
from tests.benchmarks.workloads import WORKLOADS
from tests.functions import decided, failure_of, leaf, scaled_gradient, with_entries


@pytest.mark.parametrize(
    ("name", "size", "route", "most"),
    [
        ("matmul", 30_000, "probes", 8),
        ("convolution", 30_000, "probes", 8),
        ("norm", 30_000, "probes", 16),
        ("layer_norm", 100_000, "probes", 14),
        ("relu", 300_000, "probes", 16),
        ("sort", 30_000, "probes", 20),
        ("relu_network", 30_000, "probes", 24),
        ("relu_network", 100_000, "ladders of steps", 64),
    ],
)
def test_what_a_large_pass_costs(name, size, route, most):
    verdict = decided(*WORKLOADS[name](size))
    assert verdict.passed and verdict.route == route and verdict.evaluations <= most


def test_a_tight_tolerance_finds_the_step_that_suits_the_curvature():
    verdict = decided(lambda x: (6 * x).sin() + 3, leaf(400), atol=1e-8)
    assert verdict.route == "probes" and verdict.evaluations <= 120
    faulty = with_entries(lambda x: (6 * x).sin() + 3, {(7, 300): 2e-8})
    assert failure_of(faulty, leaf(400), atol=1e-8).input_index == (300,)


def _unseen_float32(x):
    return torch.from_numpy(x.detach().cpu().numpy().astype("float32")).to(x)


@pytest.mark.parametrize("size", [300, 30_000])
@pytest.mark.parametrize("seed", range(3))
def test_steps_between_the_kinks_of_a_sort_hide_no_staircase(size, seed):
    def func(x):
        return torch.cat([x.sort().values, _unseen_float32(x[:2])])

    assert not gradcheck(func, leaf(size, seed=seed), raise_exception=False)


def test_steps_between_the_kinks_of_a_sort_hide_no_small_factor():
    error = failure_of(lambda x: scaled_gradient(x, 1.003).sort().values, leaf(30_000))
    assert error.cause == "wrong_gradient"
