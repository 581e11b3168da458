"""Each check rejects its faulty function, and passes right ones."""

import pytest
import torch
from torch import nn
from torch.autograd import Function

import gradconf
from gradconf import check_samples, gradcheck, gradgradcheck
from gradconf.checks import load
from gradconf.config.fields import CHECKS
from gradconf.function.redraws import redraws
from tests.checks.helpers import rejected
from tests.functions import counting, custom, failure_of, leaf, scaled_gradient, sine, wrong_sine


def raw(tensor):
    """What a kernel sees that has a pointer and a shape, but no strides."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def is_batched(tensor):
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


@pytest.mark.parametrize("check", CHECKS)
def test_every_declared_check_has_a_module_and_passes_a_right_function(check):
    assert callable(load(check))
    inputs = (leaf(3, 4), leaf(4, seed=1))
    assert gradcheck(lambda a, b: (a * b).sin(), inputs, strict=True, **{CHECKS[check]: True})


def test_a_backward_that_ignores_grad_output():
    func = custom(torch.sum, lambda x, g: torch.ones_like(x))
    for size in (3, 100_000):
        assert "multiply by grad_output" in str(failure_of(func, leaf(size)))


def test_undefined_grad():
    class Careless(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g * 2

    class Inventive(Careless):
        @staticmethod
        def backward(ctx, g):
            return torch.ones(3) if g is None else g * 2

    assert rejected("undefined_grad", Careless.apply, leaf(3)).cause == "unsupported"
    assert rejected("undefined_grad", Inventive.apply, leaf(3)).cause == "wrong_gradient"


def test_undefined_tangent():
    class Sum(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            return a + b

        @staticmethod
        def jvp(ctx, s, t):
            return 2 * t if s is None else s if t is None else s + t

    with gradconf.settings(check_backward_ad=False):
        assert "inputs[0] has no tangent" in str(
            rejected("undefined_grad", Sum.apply, (leaf(3), leaf(3)))
        )


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="torch casts every gradient")
def test_grad_dtypes():
    x = leaf(3, dtype=torch.float32)
    x.grad_dtype = None
    func = custom(torch.sin, lambda x, g: (g * x.cos()).double())
    assert "torch.float64" in str(rejected("grad_dtypes", func, x))


def test_grad_dtypes_sees_what_autograd_casts():
    narrow = custom(torch.sin, lambda x, g: (g * x.cos()).float(), name="Narrow")
    error = rejected("grad_dtypes", lambda x: 2 * narrow(x * 2), leaf(3))
    assert "Narrow returns a gradient in torch.float32" in str(error)
    with gradconf.enable("grad_dtypes"):
        assert gradcheck(custom(torch.neg, lambda x, g: -g.double()), leaf(3, dtype=torch.float32))
        assert gradcheck(custom(torch.Tensor.float, lambda x, g: g), leaf(3))
    complex_tangent = custom(torch.neg, lambda x, g: -g, lambda x, t: t * (-1 + 0j))
    with gradconf.enable("forward_ad"):
        assert "its tangent is" in str(rejected("grad_dtypes", complex_tangent, leaf(3)))


def test_batched_grad():
    through_numpy = custom(torch.neg, lambda x, g: torch.from_numpy(-g.numpy()), name="Negate")
    assert rejected("batched_grad", through_numpy, leaf(3)).operator == "Negate"
    func = custom(torch.neg, lambda x, g: g if is_batched(g) else -g)
    assert rejected("batched_grad", func, leaf(3)).cause == "wrong_gradient"


def test_batched_forward_grad():
    func = custom(torch.neg, lambda x, g: -g, lambda x, t: t * 1 if is_batched(t) else -t)
    assert rejected("batched_forward_grad", func, leaf(3)).cause == "wrong_gradient"
    dropout = nn.Dropout()
    assert rejected("batched_forward_grad", dropout, leaf(9)).cause == "unsupported"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_batched_forward_grad_passes_right_functions(dtype):
    x, weight = leaf(64, dtype=dtype), leaf(64, 64, seed=1, dtype=dtype).detach()
    for func, inputs in [
        (lambda x: (weight @ x).tanh() @ weight, x),
        (lambda x: x.masked_fill(torch.arange(64) < 9, -torch.inf), x),
        (lambda x: (x * x + 1e-5).sqrt(), nn.Parameter(x.detach())),
        (lambda empty, x: (2 * empty, x.sin()), (leaf(0, dtype=dtype), x)),
    ]:
        assert gradcheck(func, inputs, check_batched_forward_grad=True)


def test_batched_forward_grad_names_the_input():
    func = custom(torch.neg, lambda x, g: -g, lambda x, t: t * 1 if is_batched(t) else -t)
    error = rejected("batched_forward_grad", lambda *xs: func(xs[7]) + sum(xs), [leaf(2)] * 12)
    assert "when the tangent of inputs[7] is batched" in str(error)


@pytest.mark.parametrize(
    ("func", "shape", "words"),
    [
        (custom(lambda x: raw(x) * 2, lambda x, g: g * 2), (5,), "inputs is strided with gaps"),
        (lambda x: x.mul_(x.stride(0)), (5,), "inputs is strided with gaps"),
        (custom(torch.square, lambda x, g: 2 * g * raw(x)), (3, 4), "inputs is transposed"),
        (custom(torch.neg, lambda x, g: -raw(g)), (3, 4), "grad_output of output is transposed"),
        (
            custom(torch.neg, lambda x, g: -(g if g.stride(0) else raw(g))),
            (5,),
            "grad_output of output is expanded (stride 0)",
        ),
        (
            lambda x: x.contiguous().as_strided((5,), (1,), 0) * 2,
            (5,),
            "inputs is at a storage offset",
        ),
        (
            lambda x: x * (2 if x.is_contiguous(memory_format=torch.channels_last) else 3),
            (2, 3, 2, 2),
            "inputs is channels-last",
        ),
    ],
)
def test_noncontiguous_names_the_tensor_and_the_layout(func, shape, words):
    error = rejected("noncontiguous", func, leaf(*shape))
    cause = "wrong_gradient" if "the gradient of" in str(error) else "wrong_output"
    assert error.cause == cause and words in str(error)


@pytest.mark.parametrize("other", [[2, 0, 1], [True, True, False], [0.5, 1.5, 2.5]])
def test_noncontiguous_varies_inputs_without_a_gradient(other):
    error = rejected("noncontiguous", lambda x, k: x * raw(k), (leaf(3), torch.tensor(other)))
    assert "inputs[1]" in str(error)


def test_a_refused_layout_is_unsupported():
    assert rejected("noncontiguous", lambda x: x.view(-1), leaf(3, 4)).cause == "unsupported"


def test_partial_grads():
    class Sum(Function):
        @staticmethod
        def forward(ctx, *terms):
            return sum(terms)

        @staticmethod
        def backward(ctx, g):
            return (g, g, g if any(ctx.needs_input_grad[:2]) else None)

    error = rejected("partial_grads", Sum.apply, (leaf(2), leaf(2), leaf(2)))
    assert error.input == "inputs[2]" and "only inputs[2] needs a gradient" in str(error)
    many = counting(lambda *terms: sum(terms))
    gradcheck(many, [leaf(2) for _ in range(12)], check_partial_grads=True)
    assert many.calls < 3 * 12


class _Exp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0].data.mul_(g).clone()


_in_grad_output = custom(torch.sin, lambda x, g: g.data.mul_(x.detach().cos()), name="Reuses")


@pytest.mark.parametrize(
    ("func", "what"),
    [
        (_in_grad_output, "the grad_output of output"),
        (lambda x: 2 * _in_grad_output(x), "the grad_output of Reuses"),
        (custom(torch.sin, lambda x, g: g * x.data.cos_()), "inputs"),
        (_Exp.apply, "output"),
    ],
)
def test_mutation_names_the_tensor_and_restores_it(func, what):
    x = leaf(6)
    error = failure_of(func, x, strict=True)
    assert (error.check, error.cause) == ("mutation", "mutation")
    assert f"overwrote {what}\n" in str(error)
    assert torch.equal(x, leaf(6))


def test_an_overwritten_input_is_never_called_nondeterministic():
    func = custom(torch.sin, lambda x, g: g * x.data.cos_())
    assert failure_of(func, leaf(6)).cause == "mutation"


@pytest.mark.parametrize(
    ("func", "size"),
    [
        (lambda x: x.softmax(0).sum(), 5),
        (lambda x: x * 1e-7, 5),
        (lambda x: x * 1e-7, 5000),
        (lambda x: (x - 100).relu(), 5000),
        (torch.argmax, 5),
        (torch.sin, 0),
    ],
)
def test_nonzero_grad(func, size):
    with gradconf.settings(atol=1e-5):
        assert rejected("nonzero_grad", func, leaf(size)).cause == "vacuous"


def test_nonzero_grad_accepts_what_could_have_failed():
    with gradconf.enable("nonzero_grad"):
        assert gradgradcheck(lambda x: x * 0, leaf(3))
        assert gradcheck(lambda a, b: a + 0 * b, (leaf(3), leaf(3)))
        assert gradcheck(lambda x: x[4321] * 3e-5, leaf(5000))
        assert gradcheck(lambda x: x * 2, leaf(3), check_second_order=True)


def test_a_test_that_is_vacuous_on_some_draws_is_checked_on_another():
    def hinge(x, slope=1):  # it moves only where two elements lie close together
        return (0.3 - scaled_gradient(x, slope).diff().abs()).relu()

    vacuous = [x for seed in range(20) if not hinge(x := leaf(3, seed=seed)).any()]
    assert len(vacuous) > 5
    for x in vacuous:
        before = x.detach().clone()
        assert gradcheck(hinge, x, strict=True)
        error = rejected("nonzero_grad", lambda x: hinge(x, 2), x)
        assert error.cause == "wrong_gradient" and torch.equal(x, before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_redraws_stay_in_range_and_rescue_no_test_that_is_always_vacuous(dtype):
    x = leaf(8, dtype=dtype)
    for func in (torch.round, torch.sign, lambda x: x.softmax(0).sum()):
        assert failure_of(func, x, check_nonzero_grad=True).cause == "vacuous"
    drawn = torch.stack([each[0] for each in redraws({0: x.detach()})])
    assert x.min() <= drawn.min() and drawn.max() <= x.max()
    assert (drawn[:16].sign() == x.sign()).all() and (drawn[16:].sign() != x.sign()).any()


def test_checks_of_a_backward_run_without_backward_ad_where_they_are_named():
    surrogate = custom(torch.sign, lambda x, g: g * x.cos())
    careless = custom(torch.sign, lambda x, g: g * raw(x).cos())
    named = {"check_backward_ad": False, "check_noncontiguous": True}
    assert gradcheck(surrogate, leaf(3, 4), **named)
    assert failure_of(careless, leaf(3, 4), **named).check == "noncontiguous"
    with gradconf.disable("backward_ad"):
        assert gradcheck(surrogate, leaf(3, 4), check_mutation=True, check_compile=False)
        unsteady = custom(torch.sign, lambda x, g: g * torch.rand_like(g))
        assert failure_of(unsteady, leaf(3), check_retain_graph=True).cause == "nondeterministic"
    with gradconf.enable("noncontiguous"):  # inherited, so it yields, and forward mode is asked for
        assert failure_of(careless, leaf(3, 4), check_backward_ad=False).check == "forward_ad"
    with pytest.raises(gradconf.ConfigError, match="check_shapes=True needs"):
        gradcheck(surrogate, leaf(3), check_backward_ad=False, check_shapes=True)


def test_a_function_with_only_a_jvp_passes_strict():
    class Tangent(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        jvp = staticmethod(lambda ctx, t: 2 * t)

    assert gradcheck(Tangent.apply, leaf(3), strict=True, check_backward_ad=False)


class _Scale(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.inner = nn.Linear(3, 3).double()
        self.func = func

    def forward(self, x):
        return x @ self.func(self.inner.weight) + self.inner.bias


def test_parameters_are_named_in_both_modes():
    assert rejected("parameters", _Scale(wrong_sine), leaf(2, 3)).input == "func.inner.weight"
    wrong = _Scale(lambda w: scaled_gradient(w, 2))
    with gradconf.settings(check_backward_ad=False):
        assert rejected("parameters", wrong, leaf(2, 3)).input == "func.inner.weight"
    assert gradcheck(_Scale(sine), leaf(2, 3).detach(), strict=True)


LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), (2, 4)),
    "Conv2d": (lambda: nn.Conv2d(2, 3, 2), (2, 2, 4, 4)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(2, 3, 2), (2, 2, 4)),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(2), (3, 2, 2, 2)),
    "BatchNorm1d eval": (lambda: nn.BatchNorm1d(2).eval(), (3, 2)),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(2, affine=True), (2, 2, 5)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (3, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    "Dropout": (nn.Dropout, (4, 5)),
    "Dropout2d": (nn.Dropout2d, (2, 4, 2, 2)),
    "ReLU in place": (lambda: nn.ReLU(inplace=True), (4, 5)),
    "PReLU": (nn.PReLU, (4, 5)),
    "MaxPool2d": (lambda: nn.MaxPool2d(2), (1, 2, 4, 4)),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (1, 2, 3, 3)),
    "GRU": (lambda: nn.GRU(3, 2), (3, 2, 3)),
    "LSTM": (lambda: nn.LSTM(3, 2), (3, 2, 3)),
    "spectral_norm": (
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)).eval(),
        (2, 3),
    ),
    "Transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 6), (3, 2, 4)),
    "Flatten": (nn.Flatten, (2, 3, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_stock_layers_raise_no_alarm_and_keep_their_state(name):
    build, shape = LAYERS[name]
    torch.manual_seed(0)
    layer = build().double()
    before = {key: value.clone() for key, value in layer.state_dict().items()}
    assert gradcheck(layer, leaf(*shape), strict=True)
    assert all(torch.equal(before[key], value) for key, value in layer.state_dict().items())
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Lazy")
def test_scripted_lazy_and_sparse_modules():
    if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
        assert gradcheck(torch.jit.script(nn.Linear(3, 2).double()), leaf(2, 3), strict=True)
    assert gradcheck(nn.LazyLinear(2, dtype=torch.float64), leaf(2, 3), strict=True)
    table = nn.Embedding(4, 2, sparse=True).double()
    assert gradcheck(table, torch.tensor([1, 1, 3]), check_parameters=True)


@pytest.mark.parametrize("strict", [False, True])
def test_a_function_that_returns_no_tensor_never_passes(strict):
    assert failure_of(lambda x: x.sum().item(), leaf(3), strict=strict).cause == "vacuous"


def test_a_backward_that_gives_no_gradient_has_a_zero_second_derivative():
    assert gradgradcheck(custom(torch.floor, lambda x, g: None), leaf(3))


def test_second_order():
    lost = custom(torch.sin, lambda x, g: g * x.detach().cos())
    assert rejected("second_order", lost, leaf(4)).output == "grad(inputs)"
    consistent_but_wrong = custom(torch.square, lambda x, g: 3 * x * g)
    assert gradgradcheck(consistent_but_wrong, leaf(4))
    assert failure_of(consistent_but_wrong, leaf(4), check_second_order=True).check == "backward_ad"


def test_func():
    assert rejected("func", sine, leaf(3)).cause == "unsupported"  # it has no setup_context

    def differs(x):
        return scaled_gradient(x, 2 if torch._C._are_functorch_transforms_active() else 1)

    assert "torch.func.vjp" in str(rejected("func", differs, leaf(3)))
    assert gradcheck(nn.Linear(3, 2).double(), leaf(3), strict=True, check_func=True)


@gradconf.slow
def test_compile():
    def differs(x):
        return scaled_gradient(x, 2 if torch.compiler.is_compiling() else 1)

    for size in range(2, 13):  # more variants than Dynamo compiles for one function
        assert rejected("compile", differs, leaf(size)).cause == "wrong_gradient"
    assert gradcheck(nn.Linear(3, 2).double(), leaf(3), strict=True, check_compile=True)
    with pytest.raises(gradconf.ConfigError, match="aot_eager"):
        gradcheck(torch.sin, leaf(3), check_compile=True, compile_backend="aot_eagre")


def registered(name, fake, real=torch.sin):
    @torch.library.custom_op(f"gradconf_tests::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return real(x)

    operator.register_fake(fake)
    operator.register_autograd(
        lambda ctx, g: g * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return operator


@gradconf.slow
def test_compile_compares_a_fake_with_the_real_operator():
    narrow = registered("narrow", lambda x: torch.empty_like(x, dtype=torch.float32))
    turned = registered("turned", torch.empty_like, lambda x: x.T.contiguous().sin().T)
    in_backward = custom(torch.cos, lambda x, g: -g * turned(x))
    for func, name in [(narrow, "narrow"), (turned, "turned"), (in_backward, "turned")]:
        error = rejected("compile", func, leaf(3, 4))
        assert (error.cause, error.operator) == ("wrong_output", f"gradconf_tests::{name}")
    assert gradcheck(registered("true", torch.empty_like), leaf(3, 4), check_compile=True)
    writes = registered("writes", torch.empty_like, lambda x: x.sin_().clone())
    error = failure_of(
        lambda x: writes(x * 1), leaf(3), check_backward_ad=False, check_compile=True
    )
    assert error.cause == "mutation"


def test_check_samples_names_the_sample_and_the_tensor():
    used, base = leaf(2), torch.zeros(4, 2)
    used.sum().backward()
    check_samples((leaf(2), {"w": [leaf(2)]}) for _ in range(20))
    check_samples([base[0], base[1], (base[2], base[2]), torch.empty(0), torch.empty(0)])
    check_samples([base[:, 0], base[:, 1], base.to_sparse()])
    for samples, words in [
        ([leaf(2), {"w": leaf(2) * 2}], r'samples\[1\]\["w"\] is not a leaf'),
        ([(1, [used])], r"samples\[0\]\[1\]\[0\] already has .grad"),
        ([(base[:3],), (leaf(2),), (base[2:],)], r"samples\[2\]\[0\] shares .* samples\[0\]\[0\]"),
    ]:
        with pytest.raises(AssertionError, match=words):
            check_samples(samples)


def test_a_function_without_a_return_is_vacuous_under_strict():
    error = failure_of(lambda x: None, leaf(3), strict=True)
    assert (error.check, error.cause) == ("nonzero_grad", "vacuous")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_check_samples_takes_nested_tensors():
    one, other = (torch.nested.nested_tensor([torch.ones(2, 2), torch.ones(3, 2)]) for _ in "ab")
    check_samples([one, other.transpose(1, 2)])
    with pytest.raises(AssertionError, match="shares memory"):
        check_samples([one, one.transpose(1, 2)])
