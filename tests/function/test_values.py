"""The user's tensors as they are, and values that are no plain tensors."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import gradconf
from gradconf import gradcheck, gradgradcheck
from gradconf.function.layouts import overlapping
from tests.functions import custom, failure_of, leaf, leaf_of, scaled_gradient, wrong_sine


@pytest.mark.parametrize("checker", [gradcheck, gradgradcheck])
def test_tensors_given_by_keyword(checker):
    def scale(x, *, options, power):
        return x * options["inner"](options["weight"]) ** power

    kwargs = {"options": {"weight": leaf(3, seed=1), "inner": torch.sin}, "power": 2}
    assert checker(scale, leaf(3), kwargs=kwargs, strict=True)
    kwargs["options"]["inner"] = lambda w: scaled_gradient(w, 2)
    error = failure_of(scale, (leaf(3).detach(),), checker, kwargs=kwargs)
    assert error.input == 'kwargs["options"]["weight"]'
    with pytest.raises(TypeError, match="kwargs must map"):
        checker(scale, leaf(3), kwargs=[1])


@pytest.mark.parametrize("make", [lambda x: x, torch.clone, lambda x: nn.Parameter(x.detach())])
@pytest.mark.parametrize("inner", [torch.sin, torch.sin_])
def test_attributes_reach_the_function_in_every_check(make, inner):
    x = make(leaf(2, 3))
    x.gain = 3
    options = {"strict": True, "check_second_order": True, "check_func": inner is torch.sin}
    assert gradcheck(lambda x, y: x.gain * inner(x) * y, (x, leaf(3)), **options)


@pytest.mark.parametrize("make", [lambda x: x, torch.clone])
def test_hooks_count_once_in_every_run(make):
    x = make(leaf(2, 3))
    x.register_hook(lambda g: g if g is None else g / 2)
    assert failure_of(torch.sin, x).cause == "wrong_gradient"
    options = {"strict": True, "check_forward_ad": False}
    assert gradcheck(lambda x, y: wrong_sine(x) * y, (x, leaf(3)), **options)


def test_every_grad_is_left_as_it_was():
    source, weight, other = leaf(3), leaf(3, seed=1), leaf(3, seed=2)
    (x := source * 2).retain_grad()
    grad = weight.grad = torch.ones_like(weight)

    def backward(x, g):
        weight.grad += 1
        return g

    def func(_):
        other.sum().backward()
        return custom(torch.clone, backward)(x) * weight

    assert gradcheck(func, x)
    assert (x.grad, source.grad, other.grad) == (None, None, None)
    assert weight.grad is grad and (grad == 1).all()


@pytest.mark.parametrize("pick", [lambda m, n: m[n], lambda m, n: m[:, n]])
def test_disjoint_views_stay_in_their_memory(pick):
    memory = leaf(3, 3).detach()
    views = [pick(memory, n).requires_grad_() for n in range(2)]
    places = {(views[0].data_ptr(), views[1].data_ptr())}
    assert gradcheck(lambda a, b: places.add((a.data_ptr(), b.data_ptr())) or a * b, views)
    assert len(places) == 1


def test_overlap_is_found_exactly():
    generator, memory = np.random.default_rng(0), torch.arange(40.0)
    for _ in range(200):
        views = [
            memory[start::step][:size] for start, step, size in generator.integers(1, 7, (4, 3))
        ]
        elements = [set(each.tolist()) for each in views]
        expected = [n for n in range(4) if elements[n] & set().union(*elements[:n])]
        assert sorted(overlapping(views)) == expected


def test_two_tensors_on_one_array_are_varied_alone():
    array = np.linspace(1, 2, 4)
    inputs = [torch.from_numpy(part).requires_grad_() for part in (array[:3], array[1:])]
    assert gradcheck(torch.mul, inputs)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_given_grad_outputs_keep_their_layout(requires_grad):
    def backward(x, g):
        return g * x.cos() if g.is_contiguous() else g * x.detach().cos()

    func, grad_output = custom(torch.sin, backward), leaf(6).detach()[::2]
    assert gradgradcheck(func, leaf(3), grad_output.clone().requires_grad_(requires_grad))
    error = failure_of(
        func, leaf(3), gradgradcheck, grad_outputs=grad_output.requires_grad_(requires_grad)
    )
    assert error.cause == "wrong_gradient"


def test_a_backward_may_write_to_given_grad_outputs():
    grad_output = leaf(3, seed=1)
    assert gradgradcheck(custom(torch.neg, lambda x, g: g.neg_()), leaf(3), grad_output)
    assert torch.equal(grad_output, leaf(3, seed=1))


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"check_backward_ad": False}])
@pytest.mark.parametrize("write", [lambda x: x.data.mul_(2), lambda x: x.detach().mul_(2)])
def test_a_forward_that_overwrites_an_input_unseen(write, options):
    x, y = leaf(4), leaf(4, seed=1)
    for func in (lambda x, y: x * write(y), lambda x, y: x.sin_() * write(y)):
        error = failure_of(func, (x, y), **options)
        assert error.cause == "mutation" and "forward overwrote inputs[1]" in str(error)
    assert torch.equal(x, leaf(4)) and torch.equal(y, leaf(4, seed=1))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    parts = [leaf(2, 3).detach(), leaf(4, 3, seed=1).detach()]
    x = torch.nested.nested_tensor(parts, layout=layout, requires_grad=True)
    assert gradcheck(lambda x, w: nn.functional.linear(x, w), (x, leaf(2, 3)))
    with gradconf.disable("forward_ad", "batched_grad"):
        assert gradcheck(lambda x, w: x.values().sin() * w, (x, leaf()), strict=True)
    assert failure_of(lambda x: wrong_sine(x.values()), x).cause == "wrong_gradient"
    assert failure_of(lambda x: x * 2, x, check_forward_ad=True).cause == "unsupported"
    constant = x.detach()
    assert gradcheck(nn.functional.linear, (constant, leaf(2, 3)))


class Boxed:
    """Stands for a tensor, and answers for its attributes."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        unboxed = tree_map(lambda each: each.inner if isinstance(each, cls) else each, args)
        return cls(func(*unboxed, **(kwargs or {})))


class Tagged(torch.Tensor):
    pass


def test_tensor_likes_and_subclasses():
    assert gradcheck(torch.mul, (Boxed(leaf(3)), Boxed(leaf(3, seed=1))), strict=True)
    assert gradgradcheck(torch.sin, Boxed(leaf(3)))
    error = failure_of(lambda x: Boxed(wrong_sine(x.inner)), Boxed(leaf(3)))
    assert (error.input, error.output) == ("inputs.inner", "output.inner")
    kinds, x = set(), leaf(3, 2).detach().as_subclass(Tagged).requires_grad_()
    assert gradcheck(lambda x: kinds.add(type(x)) or x.sin(), x, check_noncontiguous=True)
    assert kinds == {Tagged}


def test_a_sparse_gradient_of_a_dense_input():
    def look_up(table):
        return nn.functional.embedding(torch.tensor([3, 0, 3]), table, sparse=True)

    assert gradcheck(look_up, leaf(4, 2))
    assert failure_of(lambda w: wrong_sine(look_up(w)), leaf(4, 2)).cause == "wrong_gradient"


def test_flags_and_numbers_as_torch_takes_them():
    options = {
        "eps": torch.tensor(1e-6, dtype=torch.float64),
        "atol": np.float32(1e-6),
        "rtol": np.array([1e-3]),
    }
    assert gradcheck(torch.sin, leaf(3), fast_mode=np.True_, masked=0, **options)
    assert gradgradcheck(torch.sin, leaf(3), check_fwd_over_rev=1, nondet_tol=np.int64(0))
    no_jvp = custom(torch.neg, lambda x, g: -g)
    assert failure_of(no_jvp, leaf(3), check_forward_ad=1).check == "forward_ad"
    with pytest.raises(gradconf.ConfigError, match="eps"):
        gradcheck(torch.sin, leaf(3), eps=torch.ones(2))


def test_a_complex_tangent_of_a_real_output():
    func = custom(torch.neg, lambda x, g: -g, lambda x, t: t * (-1 + 1j))
    assert "imaginary part" in str(failure_of(func, leaf(3), check_forward_ad=True))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "func",
    [
        lambda x: x[x > 0],
        lambda x: x.view(1, -1) if x[1] > 0 else x.view(-1, 1),
        lambda x: (x * 2,) if x[1] > 0 else (x * 2, x * 3),
    ],
)
def test_outputs_that_change_their_form_under_a_step(func, dtype):
    error = failure_of(func, leaf_of([1, 0, 2], dtype))
    assert error.cause == "kink" and "changes" in str(error)
    assert gradcheck(func, leaf_of([1, 0.01, 2], dtype))


def test_the_cast_cache_of_autocast_hides_no_step():
    seen = set()

    def func(weight):
        product = torch.mm(torch.eye(2), weight)
        seen.add((torch.equal(product, weight.detach().bfloat16()), bool(product.any())))
        return product.float()

    weight = torch.zeros(2, 2, requires_grad=True)  # where even a tiny step survives the cast
    with torch.autocast("cpu"):
        gradcheck(func, weight, raise_exception=False)
        func(weight)
    assert seen == {(True, False), (True, True)}


def test_an_in_place_function_on_a_leaf_is_recognised():
    for func in (torch.sin_, lambda x: x[1:].sin_()):
        assert gradcheck(func, leaf(3))


@pytest.mark.parametrize("order", [1, -1])
def test_outputs_under_keys_that_print_alike_are_all_checked(order):
    keys = nn.ReLU(), nn.ReLU()

    def activations(*funcs):
        return lambda x: {key: func(x) for key, func in zip(keys, funcs[::order], strict=True)}

    assert gradcheck(activations(torch.sin, torch.cos), leaf(3), strict=True)
    error = failure_of(activations(wrong_sine, torch.cos), leaf(3))
    assert error.output == "output[ReLU()]" + "#2" * (order < 0)


@pytest.mark.parametrize("kind", ["uint16", "uint64", "float4_e2m1fn_x2", "meta"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_constants_that_torch_has_few_operators_for(kind, dtype):
    constant = torch.arange(4, device="meta" if kind == "meta" else None)
    if kind != "meta":
        constant = constant.view(getattr(torch, kind, torch.uint8))
    layer = nn.Tanh()
    layer.register_buffer("packed", constant.clone())
    x = leaf(4, dtype=dtype)
    assert gradcheck(lambda x, _: layer(x), (x, constant), strict=True, check_shapes=True)
    assert failure_of(lambda x, _: wrong_sine(x), (x, constant)).cause == "wrong_gradient"


def test_an_input_without_values_is_refused_by_name():
    with pytest.raises(ValueError, match=r"inputs\[0\] requires a gradient, but .* meta device"):
        gradcheck(torch.sin, (torch.ones(3, device="meta", requires_grad=True),))
