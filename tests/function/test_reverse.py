"""The first backward pass is judged, and the second one is compared with it."""

import random

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import gradconf
from gradconf import gradcheck, gradgradcheck
from tests.functions import custom, failure_of, leaf, wrong_sine

REVERSE_ONLY = {"strict": True, "check_forward_ad": False}


def by_pass(first, later):
    """A sine whose gradient has one factor in the first pass through a graph, and then another."""

    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.factor = lambda: first
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            factor, ctx.factor = ctx.factor(), later
            return factor * g * ctx.saved_tensors[0].cos()

    return Sine.apply


@pytest.mark.parametrize("options", [{}, {"fast_mode": True}, REVERSE_ONLY])
@pytest.mark.parametrize("size", [1, 300])
def test_a_wrong_first_pass_is_a_wrong_gradient(size, options):
    error = failure_of(by_pass(2, lambda: 1), leaf(size), **options)
    assert (error.check, error.cause) == ("backward_ad", "wrong_gradient")
    assert error.analytical == pytest.approx(2 * error.numerical, rel=1e-3)


@pytest.mark.parametrize("options", [{}, REVERSE_ONLY])
def test_the_first_pass_of_the_whole_check_counts(options):
    factors = iter([3])
    func = custom(torch.sin, lambda x, g: next(factors, 1) * g * x.cos())
    error = failure_of(func, leaf(7), **options)
    assert error.cause == "nondeterministic" and "very first backward" in str(error)


@pytest.mark.parametrize("options", [{}, REVERSE_ONLY])
@pytest.mark.parametrize(
    ("later", "words"), [(lambda: 0, "does not repeat the first"), (lambda: {}["x"], "KeyError")]
)
def test_a_graph_for_one_use(later, words, options):
    func = by_pass(1, later)
    error = failure_of(func, leaf(40), **options)
    assert error.check == "retain_graph" and words in str(error)
    assert gradcheck(func, leaf(40), check_retain_graph=False, **options)
    with gradconf.broken("retain_graph", reason="one use"):
        assert gradcheck(func, leaf(40), **options)


@pytest.mark.skipif(
    not hasattr(torch._C._autograd, "_get_current_graph_task_keep_graph"), reason="an older torch"
)
def test_with_the_check_off_graphs_are_freed_as_in_training():
    kept = set()

    def backward(x, g):
        kept.add(torch._C._autograd._get_current_graph_task_keep_graph())
        return -g

    inputs = (leaf(3), leaf(3, seed=1))
    with gradconf.settings(**REVERSE_ONLY, check_retain_graph=False):
        assert gradcheck(lambda x, y: (custom(torch.neg, backward)(x).sin(), x * y), inputs)
        assert kept == {False}
        assert gradgradcheck(lambda x, y: (x.sin() * y, x.exp()), inputs)


def test_random_numbers_in_backward_are_not_blamed_on_the_graph():
    func = custom(torch.sin, lambda x, g: g * x.cos() * (1 + 1e-4 * torch.rand(())))
    assert failure_of(func, leaf(5)).cause == "nondeterministic"


def test_a_plain_pass_makes_few_backward_passes_before_the_engine():
    seen = []
    func = custom(torch.sin, lambda x, g: seen.append(g.clone()) or g * x.cos())
    assert gradcheck(func, leaf(50))
    assert seen[0].all() and torch.equal(seen[0], seen[1]) and not seen[2].any()


def _gather(noise):
    index = torch.arange(90) % 6

    def backward(x, g):
        order = torch.tensor(noise.sample(range(90), 90))
        return torch.zeros_like(x).index_add(0, index[order], g[order])

    return custom(lambda x: x[index], backward)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_atomic_adds_pass_where_rows_repeat(scale, dtype):
    gather = _gather(random.Random(0))
    options = {**REVERSE_ONLY, "check_nonzero_grad": False, "check_batched_grad": False}
    assert gradcheck(lambda x: scale * gather(x), leaf(6, dtype=dtype), **options)


def test_atomic_adds_within_a_row_need_the_suggested_tolerance():
    gather, weights = _gather(random.Random(0)), leaf(90, seed=1).detach()
    error = failure_of(lambda x: gather(x) @ weights, leaf(6))
    assert error.cause == "nondeterministic"
    suggested = float(str(error).rpartition("nondet_tol=")[2].split()[0])
    assert 1e-16 < suggested < 1e-12


def test_the_rows_of_a_small_output_are_repeated_too():
    gather, weights = _gather(random.Random(0)), leaf(90, seed=1).detach()
    error = failure_of(lambda x: (x.repeat(50), gather(x) @ weights, x.repeat(50)), leaf(6))
    assert error.cause == "nondeterministic" and "from output[1]" in str(error)


def test_a_gradient_that_cancels_has_the_rounding_of_the_others():
    gather = _gather(random.Random(0))

    def func(x, shift):
        return (x + gather(shift).view(15, 6)).log_softmax(0)

    assert "size of rounding" in str(failure_of(func, (leaf(15, 6), leaf(6))))


def test_unsteady_rounding_is_reported_by_one_check_only():
    gather, weights = _gather(random.Random(0)), leaf(90, seed=1).detach()
    with gradconf.broken("backward_ad", reason="atomic adds"):
        assert gradcheck(lambda x: gather(x) @ weights, leaf(6), check_noncontiguous=True)


@pytest.mark.parametrize("junk", [5e-324, 1e-300, 0.5, torch.inf, torch.nan])
def test_no_tolerance_is_suggested_for_junk(junk):
    counter = iter(range(10**6))

    def backward(x, g):
        return torch.cat([g, g.new_full((1,), junk * next(counter) if next(counter) else 0)])

    error = failure_of(custom(lambda x: x[:3].clone(), backward), leaf(4))
    assert error.cause == "nondeterministic" and "would cover" not in str(error)


@pytest.mark.parametrize("retains", [False, True])
def test_reentrant_checkpoints(retains):
    hidden, x = leaf(5, seed=1), leaf(5)

    def through(inner):
        return lambda x: checkpoint(lambda y: inner(y) * hidden, x, use_reentrant=True)

    with gradconf.settings(check_retain_graph=retains):
        assert gradcheck(through(torch.sin), x)
        assert failure_of(through(wrong_sine), x).cause == "wrong_gradient"
    assert x.grad is None and hidden.grad is None
    with pytest.raises(RuntimeError, match="compatible with"):
        gradgradcheck(through(torch.sin), x)


def test_a_leaf_that_only_the_graph_shows_gets_no_grad():
    fetch = {0: leaf(5, seed=1)}.get
    assert gradcheck(lambda x: checkpoint(torch.sin, x, use_reentrant=True) * fetch(0), leaf(5))
    assert fetch(0).grad is None


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (2, False)])
def test_a_backward_that_accumulates_into_its_parameters_itself(factor, passes):
    class Recomputed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3).double()

        def forward(self, x):
            def backward(x, g):
                with torch.enable_grad():
                    self.inner(x.detach()).backward(factor * g)
                return g @ self.inner.weight

            return custom(self.inner, backward)(x)

    module = Recomputed()
    assert gradcheck(module, leaf(2, 3), check_parameters=True, raise_exception=False) is passes
    assert module.inner.weight.grad is None
