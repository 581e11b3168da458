"""The guilty line in each function carries the comment `guilty`."""

import math
import pickle
import random
from typing import Sequence  # noqa: UP035 (torch 2.4 knows no other spelling)

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import gradconf
from gradconf import gradcheck, gradgradcheck
from gradconf.culprit import blame
from tests.culprit import models
from tests.culprit.helpers import culprit_of
from tests.functions import counting, custom, failure_of, leaf, leaf_of, sine, wrong_jvp


class Cube(Function):
    @staticmethod
    def forward(ctx, x, scale=1.0):
        ctx.save_for_backward(x)
        return scale * x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):  # guilty
        return 2 * g * ctx.saved_tensors[0] ** 2, None


class Pair(Function):
    @staticmethod
    def forward(a, b):
        return a * b, a + b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g, h):  # guilty
        a, b = ctx.saved_tensors
        return g * b + h, g * a - h


class Doubled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):  # guilty
        return g


@torch.library.custom_op("culprits::triple", mutates_args=())
def triple(x: torch.Tensor, *, shift: float = 0) -> torch.Tensor:
    return 3 * x + shift


@torch.library.custom_op("culprits::product", mutates_args=())
def product(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] * parts[1]


triple.register_autograd(lambda ctx, g: 2 * g)  # guilty
product.register_autograd(lambda ctx, g: [g, g])  # guilty
bound_early = Cube.apply
stop = custom(torch.clone, lambda x, g: 0 * g, name="Stop")
reverse = custom(torch.clone, lambda x, g: -g, name="Reverse")


def harmless(x):
    """Cuts, a faulty Function and a hook, none of which changes the gradient."""
    x = (x - x.max().detach()).softmax(-1) + x
    x = x + (x - stop(x.max())).softmax(-1)
    with torch.no_grad():
        shift = x.mean()
    x = x + (x - shift - x.sum().item()).log_softmax(-1)
    centred = x - x.detach()
    x = centred + x.detach()
    x = reverse(reverse(sine(x)))
    x.register_hook(lambda g: None)
    return x


def detached(x):
    return x * x.norm().detach()  # guilty


def data(x):
    return x * x.data  # guilty


def item(x):
    return x * x.sum().item()  # guilty


def python_math(x):
    return x * math.exp(x.mean())  # guilty


def numpy(x):
    return x + torch.from_numpy(x.numpy(force=True) ** 2)  # guilty


def rebuilt(x):
    return x * torch.tensor([x[1], x[0], x[3], x[2]], dtype=x.dtype)  # guilty


def new_leaf(x):
    return x * x.detach().requires_grad_()  # guilty


def under_no_grad(x):
    with torch.no_grad():
        spread = x.std()  # guilty
        spread = spread + 1
    return x / spread


def two_cuts(x):
    with torch.no_grad():
        mean = x.sum()  # guilty
        spread = x.std()  # guilty
    return (x - mean) / spread


def function_under_no_grad(x):
    with torch.no_grad():
        y = sine(x)  # guilty
    return x * y


def writes_to_data(x):
    y = x + 1
    alias = y.data
    alias.mul_(3)  # guilty
    return y


def assigns_data(x):
    y = x + 1
    y.data = 3 * x  # guilty
    return y


def writes_under_no_grad(x):
    y = x + 1
    with torch.no_grad():
        y *= 3  # guilty
    return y


def fills_a_buffer(x):
    buffer = torch.zeros_like(x)
    with torch.no_grad():
        buffer[:] = x  # guilty
    return x * buffer


def tensor_hook(x):
    y = x.exp()
    y.register_hook(lambda g: g / 2)  # guilty
    return y + x


def node_hook(x):
    y = x.exp()
    y.grad_fn.register_hook(lambda returned, given: (2 * returned[0],))  # guilty
    return y + x


def in_a_checkpoint(x):
    return checkpoint(detached, x, use_reentrant=False)


def in_a_reentrant_checkpoint(x):
    return checkpoint(Cube.apply, x, use_reentrant=True)


def pair(x):
    if torch.__version__ < (2, 13):  # torch 2.4 takes no keywords here
        return sum(Pair.apply(x, x.cos()))
    return sum(Pair.apply(x, b=x.cos()))


FAULTS = {
    "Cube": Cube.apply,
    "of Cube": bound_early,
    "backward of Cube": in_a_reentrant_checkpoint,
    "Pair": pair,
    "Doubled": lambda x: Doubled.apply(x + 1),
    "culprits::triple": lambda x: triple(x, shift=2),
    "culprits::product": lambda x: product([x, x.sin()]),
    "detach()": detached,
    "detach() at": in_a_checkpoint,
    "detach": new_leaf,
    ".data": data,
    "item()": item,
    "float()": python_math,
    "numpy()": numpy,
    "tensor()": rebuilt,
    "std() under no_grad": under_no_grad,
    "sum() under no_grad": two_cuts,
    "Sine() under no_grad": function_under_no_grad,
    "mul_()": writes_to_data,
    ".data at": assigns_data,
    "under no_grad": writes_under_no_grad,
    "setitem()": fills_a_buffer,
    "the hook": tensor_hook,
    "hook <lambda>": node_hook,
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", FAULTS)
def test_the_guilty_line_is_named_among_harmless_ones(name, dtype):
    def model(x):
        return harmless(FAULTS[name](harmless(x)) / 4)

    culprit, lines = culprit_of(model, leaf(4, dtype=dtype))
    assert name in culprit
    assert lines and all("# guilty" in line for line in lines.splitlines())


def test_the_harmless_are_harmless():
    assert gradcheck(harmless, leaf(4))


def test_the_culprit_is_in_the_message_and_survives_pickling():
    error = failure_of(lambda x: Cube.apply(x.sin()), leaf(3))
    assert f"Culprit: {error.culprit}\n" in str(error)
    assert pickle.loads(pickle.dumps(error)).culprit == error.culprit


def test_a_function_that_is_checked_alone_is_a_field_but_no_line():
    error = failure_of(Cube.apply, leaf(3))
    assert "Cube" in error.culprit and "Culprit" not in str(error)


def test_hooks_from_before_the_call_are_named_and_stay():
    x, layer = leaf(3), nn.Linear(3, 3).double()
    handle = x.register_hook(lambda g: 2 * g)  # guilty
    assert "# guilty" in culprit_of(layer, x)[1]
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [2, 2, 2]
    handle.remove()
    layer.register_full_backward_hook(lambda module, returned, given: (-returned[0],))  # guilty
    assert "# guilty" in culprit_of(layer, x)[1]
    assert not gradcheck(layer, x, raise_exception=False)


@pytest.mark.parametrize("options", [{}, {"reference": lambda x: x**3 + x * x}])
def test_half_precision(options):
    x = leaf(30, dtype=torch.bfloat16)
    assert "Cube" in culprit_of(lambda x: Cube.apply(x) + x * x, x, **options)[0]
    assert ".data" in culprit_of(lambda x: x**3 + data(x), x, **options)[0]


def test_a_cut_in_forward_mode():
    assert "# guilty" in culprit_of(detached, leaf(3), check_backward_ad=False)[1]


def test_complex_functions():
    assert "Cube" in culprit_of(lambda x: sine(Cube.apply(x)), leaf(3, dtype=torch.complex128))[0]
    assert "# guilty" in culprit_of(detached, leaf(3, dtype=torch.complex128))[1]


def test_a_function_and_a_cut_are_both_named():
    culprit, _ = culprit_of(lambda x: Cube.apply(x) + data(x), leaf(1))
    assert "Cube" in culprit and ".data" in culprit


def test_a_function_that_supplies_the_gradient_of_a_cut_is_innocent():
    class Implicit(Function):
        @staticmethod
        def forward(ctx, x, root):
            ctx.save_for_backward(root)
            return root.clone()

        @staticmethod
        def backward(ctx, g):
            return g / (2 * ctx.saved_tensors[0]), None

    def root(x):
        return Implicit.apply(x, x.detach().sqrt())

    assert gradcheck(root, leaf_of([2.0, 3.0]))
    for fault in (data, lambda x: Cube.apply(x)):
        for model in (lambda x, f=fault: f(root(x)), lambda x, f=fault: root(f(x))):
            culprit, lines = culprit_of(model, leaf_of([2.0, 3.0]))
            assert ";" not in culprit and "# guilty" in lines


def test_other_checks_name_the_function_that_fails_them_alone():
    def through(function):
        return lambda x: sine(function(sine(x)))

    assert "WrongJvp" in culprit_of(through(wrong_jvp), leaf(3), check_forward_ad=True)[0]
    flat = through(custom(torch.sin, lambda x, g: g * x.detach().cos(), name="Flat"))
    assert "Flat" in culprit_of(flat, leaf(3), gradgradcheck)[0]
    assert "Flat" in culprit_of(flat, leaf(3), check_second_order=True)[0]
    deaf = custom(torch.sin, lambda x, g: x.cos(), name="Deaf")
    assert "Deaf" in culprit_of(through(deaf), leaf(3))[0]


def test_a_fault_that_only_jittered_parameters_show():
    class Scale(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x * weight

        @staticmethod
        def backward(ctx, g):
            return g, g * ctx.saved_tensors[0]

    norm = nn.LayerNorm(3).double()
    model = lambda x: Scale.apply(norm(x), norm.weight)  # noqa: E731
    assert "Scale" in culprit_of(model, leaf(3), check_parameters=True)[0]


def test_a_nan_is_traced_past_one_that_is_dropped():
    def model(x):
        kept = torch.where(x > 0, x, 1).log()
        bad = x.sqrt()  # guilty
        dropped = torch.where(x > 9, x, -1).sqrt()
        return kept + torch.where(x > 0, bad, 0) + torch.where(x > 9, dropped, 0)

    culprit, lines = culprit_of(model, leaf_of([1.0, -2.0]))
    assert culprit.startswith("sqrt()") and "# guilty" in lines


def test_a_nan_from_a_function_names_its_backward():
    spoilt = custom(torch.sin, lambda x, g: g * x.log(), name="Spoilt")
    assert "Spoilt" in culprit_of(lambda x: spoilt(2 * x).exp(), leaf_of([-1.0]))[0]


def test_nobody_is_named_for_a_fault_that_the_search_cannot_see():
    def model(x):
        y = harmless(x)
        return y * nn.Parameter(y)  # a cut that no operation announces

    assert culprit_of(model, leaf(4))[0] is None


def test_many_harmless_cuts_take_few_replays():
    lines = "".join("    x = x + (x - x.max().detach()).softmax(0) / 99\n" for _ in range(99))
    names = {}
    exec(f"def deep(x):\n{lines}    return x * x.data", names)
    silent, searched = counting(names["deep"]), counting(names["deep"])
    gradcheck(silent, leaf(3), raise_exception=False)
    assert culprit_of(searched, leaf(3))[0] == ".data at <string>:101"
    assert searched.calls - silent.calls < 50


def test_nothing_is_searched_on_a_pass_or_for_nobody_to_read(monkeypatch):
    monkeypatch.setattr(blame, "StandIns", lambda: pytest.fail("searched"))
    assert gradcheck(harmless, leaf(4))
    assert not gradcheck(detached, leaf(4), raise_exception=False)


def test_a_function_that_breaks_in_the_search_keeps_its_failure():
    def applies():
        return [vars(each).get("apply") for each in Function.__mro__]

    before = applies()

    def model(x):
        if torch._C._len_torch_function_stack() and applies() != before:
            raise ValueError("do not look")
        return detached(x)

    assert culprit_of(model, leaf(4))[0] is None
    assert applies() == before


def test_an_apply_that_was_bound_earlier_is_named_or_else_nobody_is():
    in_a_closure, in_a_tuple = Cube.apply, (Cube.apply,)
    before = in_a_closure
    assert "Cube" in culprit_of(lambda x: in_a_closure(x.sin()), leaf(4))[0]
    assert in_a_closure == before
    assert "Cube" in (culprit_of(lambda x: in_a_tuple[0](x.sin()), leaf(4))[0] or "Cube")


def test_the_search_leaves_no_trace():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).double()
    x, before = leaf(4, 3), {name: each.clone() for name, each in model.state_dict().items()}
    state = torch.get_rng_state()
    assert "# guilty" in culprit_of(lambda x: detached(model(x)), x)[1]
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, leaf(4, 3))
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert x.grad is None and model[0].weight.grad is None


def test_a_rule_can_match_the_culprit():
    with gradconf.broken("backward_ad", reason="known", match="Culprit: the backward of Cube"):
        assert gradcheck(lambda x: Cube.apply(x.sin()), leaf(3), raise_exception=False)


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_that_is_planted_in_a_model(seed):
    assert models.trial(models.MODELS[seed % 3], random.Random(seed), torch.float64)[0] == "right"


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_surrogate_that_the_reference_shares_is_not_named(dtype):
    through = custom(torch.round, lambda x, g: g)

    def reference(x):
        return x + (x.round() - x).detach() + x.sin()

    x = leaf(8, dtype=dtype)
    assert culprit_of(lambda x: through(x) + x.sin().detach(), x, reference=reference)[0] is None
