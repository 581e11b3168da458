"""Small checks whose outcome depends on a threshold, and the means to state what is owed."""

from math import inf
from unittest import mock

import pytest
import torch

import gradconf
from gradconf.function.subject import Subject
from tests.functions import backward_through, leaf, scaled_gradient


def catches(*mutants):
    """Names the changes that fail a test. `python -m tests.benchmarks thresholds` tries them."""

    def mark(test):
        test.catches = mutants
        return test

    return mark


def outcome(func, inputs, *, evaluations=inf, backward_passes=inf, **options):
    """A check's cause of failure, or "pass". The test fails once it takes more than is allowed.

    The search for a culprit is left out, since it has costs and thresholds of its own.
    """
    limited = _at_most(backward_passes, "backward passes", Subject.pull_back)
    with (
        mock.patch.object(Subject, "pull_back", limited),
        mock.patch("gradconf.culprit.blame.find_culprits", return_value=[]),
    ):
        try:
            gradconf.gradcheck(_at_most(evaluations, "evaluations", func), inputs, **options)
        except gradconf.CheckFailed as error:
            return error.cause
    return "pass"


def _at_most(limit, unit, func):
    calls = 0

    def limited(*args, **kwargs):
        nonlocal calls
        if (calls := calls + 1) > limit:
            pytest.fail(f"more than {limit} {unit}")
        return func(*args, **kwargs)

    return limited


def single(*shape, seed=0):
    return leaf(*shape, seed=seed, dtype=torch.float32)


def around(centre, width, size, dtype=torch.float64, seed=0):
    """Inputs that lie no further than `width` from `centre`."""
    return (centre + width * leaf(size, seed=seed).detach().tanh()).to(dtype).requires_grad_()


def starting_with(values, size, dtype=torch.float64):
    x = leaf(size, dtype=dtype).detach()
    x[: len(values)] = torch.tensor(values, dtype=dtype)
    return x.requires_grad_()


def off_by(factor, func, where=slice(None)):
    """`func`, with `factor` times its derivatives for the inputs `where`."""

    def faulty(x):
        factors = torch.ones_like(x)
        factors[where] = factor
        return func(scaled_gradient(x, factors))

    return faulty


def rough(x, share=5e-4):
    """The identity. Its derivative is off by up to this share, and by another in each entry."""
    return scaled_gradient(x, 1 + share * (7 * x.detach()).sin())


def rounded_backward(x):
    return backward_through(lambda g: g.float().double())(x)


def unseen(func):
    """`func` with the values of a compiled float32 kernel, in which torch sees no cast."""

    def kernel(x):
        exact = func(x)
        narrow = torch.from_numpy(x.detach().cpu().numpy().astype("float32")).to(x.device)
        return exact + (func(narrow) - exact).detach()

    return kernel


def stairs(x, width):
    """The identity, with values that a solver has found to within `width`."""
    return x + ((x / width + 0.3).round() * width - x).detach()


def noisy(x, size):
    return x + size * (1e15 * x.detach()).sin()


def gate(x, dtype):
    return x.to(dtype).sigmoid().to(x.dtype)


def sawtooth(x, teeth):
    return (x * teeth).remainder(1).sub(0.5).abs() / teeth


def sort(x):
    return x.sort().values


def inside(low, high, func):
    """`func` with a domain that no step may leave, as that of a kernel with a device assert."""

    def guarded(x):
        if not ((low < x) & (x < high)).all():
            pytest.fail(f"a step left ({low}, {high})")
        return func(x)

    return guarded


def if_sparse(rule):
    """The identity. It applies `rule` to a grad_output that is sparse, but not one-hot."""
    return backward_through(lambda g: rule(g) if 1 < g.count_nonzero() < g.numel() / 2 else g)
