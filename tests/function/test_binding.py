"""Functions as people write them."""

import dataclasses
import warnings
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

import gradconf
from gradconf import gradcheck, gradgradcheck
from tests.functions import custom, failure_of, leaf, scaled_gradient, wrong_sine

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    label: str
    content: object


def _reached_through_a_closure(f):
    x = leaf(5)
    return (lambda _: f(x)), (x,)


def _computed_and_reached(f):
    a = leaf(5)
    b = a * 2
    return (lambda a, _: a.cos() * f(b)), (a, b)


def _computed_from_each_other(f):
    a = leaf(5)
    return (lambda a, b: a * f(b)), (a, a.exp())


def _sharing_storage(f):
    base = leaf(7).detach()
    inputs = (base[:5].detach().requires_grad_(), base[2:].detach().requires_grad_())
    return (lambda a, b: a * f(b)), inputs


def _own_generator(f):
    def func(x, generator):
        return f(x) * torch.rand(5, generator=generator, dtype=x.dtype)

    return func, (leaf(5), torch.Generator().manual_seed(1))


def _made_in_inference_mode(f):
    with torch.inference_mode():
        constant = torch.ones(5, dtype=torch.float64)
    return (lambda x, c: f(x) * c), (leaf(5), constant)


def _same_twice(f):
    x = leaf(5)
    return (lambda a, b: a * f(b)), (x, x)


def _beside_its_detached_self(f):
    x = leaf(5)
    return (lambda a, b: f(a) * b), (x, x.detach())


def _put_into_a_module(f):
    def func(weight, x):
        module = nn.Module()
        module.weight = weight
        return f(next(module.parameters())) * x

    return func, (nn.Parameter(leaf(5).detach()), leaf(5, seed=1))


# Each builds a call around `f`, which is either right or wrong.
SHAPES = {
    "list": lambda f: (lambda xs: xs[0] * f(xs[1]), ([leaf(5), leaf(5, seed=1)],)),
    "dict": lambda f: (lambda d: f(d["w"]) * d["k"], (OrderedDict(k=2, w=leaf(5)),)),
    "namedtuple": lambda f: (lambda p: Pair(None, f(p.right)), (Pair(1, leaf(5)),)),
    "dataclass": lambda f: (lambda b: Box("y", {0: f(b.content[0])}), (Box("x", [leaf(5)]),)),
    "mixed outputs": lambda f: (lambda x: (x.argmax(), None, 2.5, torch.ones(2), f(x)), leaf(5)),
    "expanded": lambda f: (f, leaf(1, 3).detach().expand(4, 3).requires_grad_()),
    "expanded view": lambda f: (f, leaf(3).expand(4, 3)),
    "unfolded": lambda f: (f, leaf(6).unfold(0, 3, 1)),
    "transposed": lambda f: (f, leaf(3, 4).T),
    "scalar": lambda f: (f, leaf()),
    "in place": lambda f: (lambda x: f(x.mul_(2)), leaf(5)),
    "in place on a result": lambda f: (lambda x: f(x.mul_(2)), leaf(5).clone()),
    "overwrites a constant": lambda f: (lambda x, c: f(x) * c.add_(1), (leaf(5), torch.ones(5))),
    "dropout": lambda f: (lambda x: torch.dropout(f(x), 0.3, True), leaf(40)),
    "returns its input": lambda f: (lambda x: (x, f(x)), leaf(5)),
    "closure": _reached_through_a_closure,
    "computed and reached": _computed_and_reached,
    "computed": _computed_from_each_other,
    "shared storage": _sharing_storage,
    "generator": _own_generator,
    "inference tensor": _made_in_inference_mode,
    "parameter": _put_into_a_module,
    "same twice": _same_twice,
    "detached twin": _beside_its_detached_self,
}


def _state(inputs):
    from gradconf.function.tree import tensors_in

    tensors = tensors_in(inputs, "").values()
    facts = [(t.tolist(), t.stride(), t.data_ptr(), t.requires_grad, t.grad_fn) for t in tensors]
    assert all(t.grad is None for t in tensors if t.is_leaf)
    return facts, torch.get_rng_state().tolist(), list(warnings.filters), gradconf.current()


@pytest.mark.parametrize("checker", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"fast_mode": True}])
@pytest.mark.parametrize("shape", SHAPES)
def test_right_gradients_pass_and_leave_no_trace(shape, options, checker):
    func, inputs = SHAPES[shape](torch.sin)
    before = _state(inputs)
    assert checker(func, inputs, **options)
    assert _state(inputs) == before


@pytest.mark.parametrize("check", ["backward_ad", "forward_ad"])
@pytest.mark.parametrize("shape", SHAPES)
def test_wrong_gradients_fail_and_leave_no_trace(shape, check):
    func, inputs = SHAPES[shape](lambda x: scaled_gradient(x, 1.1).sin())
    before = _state(inputs)
    error = failure_of(func, inputs, check_backward_ad=check == "backward_ad")
    assert (error.check, error.cause) == (check, "wrong_gradient")
    assert _state(inputs) == before


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ("list", "inputs[0][1]", "output"),
        ("dict", 'inputs[0]["w"]', "output"),
        ("namedtuple", "inputs[0].right", "output.right"),
        ("dataclass", "inputs[0].content[0]", "output.content[0]"),
        ("mixed outputs", "inputs", "output[4]"),
    ],
)
def test_paths_are_written_as_the_user_would(shape, source, target):
    error = failure_of(*SHAPES[shape](wrong_sine))
    assert (error.input, error.output) == (source, target)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs_and_outputs(layout, masked):
    x = leaf(3, 4).detach().relu().to_sparse(layout=layout).requires_grad_()
    assert gradcheck(lambda s: s * 3, x, masked=masked)
    error = failure_of(lambda s: wrong_sine(s.to_dense(masked_grad=masked)), x, masked=masked)
    assert error.cause == "wrong_gradient"


def test_elements_that_are_not_stored_count_unless_masked():
    x, matrix = leaf(3, 4).detach().relu().to_sparse().requires_grad_(), leaf(4, 2).detach()
    assert gradcheck(lambda s: torch.sparse.mm(s, matrix), x, masked=True)
    assert failure_of(lambda s: torch.sparse.mm(s, matrix), x).cause == "wrong_gradient"


def test_a_sparse_output_of_a_dense_input():
    assert gradcheck(lambda x: x.sin().to_sparse(), leaf(3, 4))
    assert gradgradcheck(lambda x: x.sin().to_sparse(), leaf(3, 4))


def test_conjugate_views_and_mixed_dtypes():
    z = leaf(20, dtype=torch.complex128)
    assert gradcheck(lambda z, x: (z.abs() * x, z * x), (z.conj(), leaf(20)), strict=True)


def test_a_function_that_takes_a_gradient_itself():
    def force(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    assert gradcheck(force, leaf(9), strict=True)


def test_an_in_place_function_with_only_a_jvp():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def jvp(ctx, t):
            return t.mul_(2)

    x = leaf(3)
    assert gradcheck(Double.apply, x, check_forward_ad=True, check_backward_ad=False)
    assert torch.equal(x, leaf(3))


def test_a_parameter_passed_as_an_input_is_checked_through_its_module():
    layer = nn.Linear(3, 2).double()
    assert gradcheck(lambda x, _: layer(x), (leaf(4, 3), layer.weight), strict=True)


def test_the_users_error_passes_through_and_inputs_are_restored():
    def explode(x):
        x.data.add_(1)
        raise KeyError("mine")

    x = leaf(3)
    with pytest.raises(KeyError, match="mine"):
        gradcheck(explode, x, raise_exception=False)
    with pytest.raises(ZeroDivisionError):
        gradcheck(custom(torch.sin, lambda x, g: 1 / 0), x)
    assert torch.equal(x, leaf(3))


def test_an_interrupt_at_a_moved_point_restores_the_input():
    x = leaf(30)

    def interrupted(y):
        if not torch.equal(y, leaf(30)):
            raise KeyboardInterrupt
        return y.sin()

    with pytest.raises(KeyboardInterrupt):
        gradcheck(interrupted, x)
    assert torch.equal(x, leaf(30))


def test_a_pending_graph_of_the_user_survives_a_check():
    x = leaf(30)
    loss = x.sin().sum()
    gradcheck(torch.sin, x, strict=True)
    loss.backward()
    assert torch.equal(x.grad, x.detach().cos())


def test_inputs_without_a_gradient_are_an_error():
    for checker in (gradcheck, gradgradcheck):
        with pytest.raises(ValueError, match="at least one input"):
            checker(torch.sin, torch.ones(3))
