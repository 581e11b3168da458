"""Everyday functions at any size, for the benchmarks and the tests of large inputs."""

import math

import torch
from torch.nn import functional

from tests.functions import leaf, sine


def _side(elements, share=1):
    return max(2, round(math.sqrt(elements / share)))


def matmul(n):
    side = _side(n, 2)
    return torch.matmul, (leaf(side, side), leaf(side, side, seed=1))


def convolution(n):
    side = _side(n, 8)
    return functional.conv2d, (leaf(2, 4, side, side), leaf(4, 4, 3, 3, seed=1))


def attention(n):
    shape = (max(1, round(n / 3 / 2048)), 64, 32)
    return functional.scaled_dot_product_attention, tuple(leaf(*shape, seed=s) for s in range(3))


def layer_norm(n):
    inputs = (leaf(n // 250, 250), leaf(250, seed=1), leaf(250, seed=2))
    return (lambda x, weight, bias: functional.layer_norm(x, (250,), weight, bias)), inputs


def solve(n):
    side = _side(n)
    matrix = leaf(side, side).detach() + 2 * math.sqrt(side) * torch.eye(side)
    return torch.linalg.solve, (matrix.requires_grad_(), leaf(side, 4, seed=1))


def relu_network(n):
    weights = [(leaf(100, 100, seed=s).detach() / 10).requires_grad_() for s in (1, 2)]
    inputs = (leaf(n // 100, 100), *weights)
    return (lambda x, first, second: (x @ first).relu() @ second), inputs


def pooling_network(n):
    side = min(32, _side(n, 3))
    inputs = (leaf(max(1, n // (3 * side**2)), 3, side, side), leaf(4, 3, 3, 3, seed=1))
    return (lambda x, w: functional.max_pool2d(functional.conv2d(x, w).relu(), 2)), inputs


def top_k(n):
    return (lambda x: x.topk(10).values), (leaf(n // 100, 100),)


def _of_one_vector(func):
    return lambda n: (func, (leaf(n),))


WORKLOADS = {
    "sin": _of_one_vector(sine),
    "tanh": _of_one_vector(torch.tanh),
    "relu": _of_one_vector(torch.relu),
    "matmul": matmul,
    "convolution": convolution,
    "attention": attention,
    "layer_norm": layer_norm,
    "norm": _of_one_vector(torch.linalg.vector_norm),
    "fft": _of_one_vector(torch.fft.rfft),
    "sort": _of_one_vector(lambda x: x.sort().values),
    "cumsum": _of_one_vector(lambda x: x.cumsum(0)),
    "solve": solve,
    "relu_network": relu_network,
    "pooling_network": pooling_network,
    "top_k": top_k,
}
KINKED = ("relu", "sort", "relu_network", "pooling_network", "top_k")
