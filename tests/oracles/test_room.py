"""Steps stay where the function is defined."""

import pytest
import torch

from gradconf import gradcheck
from tests.functions import failure_of, leaf, only_narrow, scaled_gradient, wrong_sine
from tests.scenarios import off_by, outcome


def visited(func, x, **options):
    """Every point at which a check evaluates the function, and whether it passes."""
    points = []

    def recorded(x):
        points.append(x.detach().double().clone())
        return func(x)

    passed = gradcheck(recorded, x, raise_exception=False, **options)
    return torch.stack(points), passed


def _near_edges(size, dtype):
    x = leaf(size, dtype=dtype).detach().tanh()
    x[:6] = torch.tensor([3e-6, -2e-5, 1 - 4e-6, -1 + 1e-3, 1e-2, 0.97])
    return x.requires_grad_()


FUNCTIONS = {
    "right": (torch.sin, True),
    "wrong": (lambda x: scaled_gradient(x, 2).sin(), False),
    "large values": (lambda x: x.sin() + 100, True),
    "loss": (lambda x: x.square().mean(), True),
    "wrong loss": (lambda x: scaled_gradient(x, 0).square().mean(), False),
}


@pytest.mark.parametrize("size", [6, 400])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_element_is_carried_across_an_edge(name, dtype, size):
    (func, is_right), x = FUNCTIONS[name], _near_edges(size, dtype)
    points, passed = visited(func, x, check_nonzero_grad=True)
    assert passed == is_right
    assert (points.abs() < 1).all() and (points.sign() == x.sign()).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_fault_at_an_element_near_an_edge_is_found(dtype):
    factors = torch.ones(400, dtype=dtype)
    factors[0] = 1.05
    _, passed = visited(lambda x: scaled_gradient(x, factors).sin(), _near_edges(400, dtype))
    assert not passed


@pytest.mark.parametrize("eps", [1e-6, 1e-4, 3e-3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_step_passes_a_set_eps(name, dtype, eps):
    x = (leaf(30, dtype=dtype).detach() * 3).requires_grad_()
    points, _ = visited(FUNCTIONS[name][0], x, eps=eps, check_nonzero_grad=True)
    assert ((points - x).abs() <= eps + torch.finfo(dtype).eps * x.abs()).all()


def test_a_smooth_function_sees_only_small_steps():
    for dtype, most in ((torch.float64, 2**-16), (torch.float32, 2**-3)):
        x = leaf(30, dtype=dtype).detach().tanh().requires_grad_()
        assert (visited(torch.sin, x)[0] - x).abs().max() <= most


def test_a_large_tensor_crosses_only_an_edge_that_each_of_its_slices_lies_across():
    x = leaf(4000, 2).detach()
    x[:, 1] = x[:, 1].abs()
    x[0] = 2e-6
    points, passed = visited(lambda x: x.sin() + 100, x.requires_grad_())
    assert passed and (points[:, :, 1] > 0).all()
    free = leaf(100, 100).detach()
    free[0, 0] = 2e-6
    points, passed = visited(lambda x: x.sin() + 100, free.requires_grad_())
    assert passed and len(points) <= 15 and (points - free).abs().max() <= 2**-5


@pytest.mark.parametrize("options", [{}, {"eps": 1e-4}])
def test_the_search_for_a_culprit_keeps_to_the_same_room(options):
    x = torch.linspace(0.002, 0.05, 6, requires_grad=True)
    points = []

    def recorded(x):
        points.append(x.detach().clone())
        return wrong_sine(x)

    assert failure_of(recorded, x, **options).culprit is not None
    points = torch.stack([each.float() for each in points])
    assert (points > 0).all() and (points - x).abs().max() <= options.get("eps", 1) * 1.001


def test_the_search_for_a_faint_region_keeps_to_a_set_eps():
    x = leaf(20_000, dtype=torch.float32).detach().sigmoid().requires_grad_()
    faulty, furthest = off_by(1.3, lambda x: x.logit().sum() + 1e4, slice(5000, 7500)), []
    start = x.detach().clone()

    def func(x):
        furthest.append(float((x.detach() - start).abs().max()))
        return faulty(x)

    assert outcome(only_narrow(func), x, eps=2**-10) == "wrong_gradient"
    assert max(furthest) <= 2**-10 + 2**-23
