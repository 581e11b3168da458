"""Modules are found however they are reached, and are left as they were."""

import contextlib
import random
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gradconf
from gradconf import gradcheck, gradgradcheck
from tests.functions import failure_of, leaf, scaled_gradient


class Gain(nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        self.weight, self.factor = nn.Parameter(leaf(4, seed=3).detach()), factor

    def forward(self, x, *, power=1):
        return x**power * scaled_gradient(self.weight, self.factor)


def _out_of_sight(module):
    """No closure, attribute or container leads to the module: only running it shows it."""
    fetch = {0: module}.get
    return lambda x: fetch(0)(x)


def _attribute(module):
    owner = SimpleNamespace(layer=module)
    return lambda x: owner.layer.forward(x)


WAYS = {
    "itself": lambda module: module,
    "lambda": lambda module: lambda x: module(x, power=2),
    "partial": lambda module: partial(module, power=2),
    "forward": lambda module: module.forward,
    "partial forward": lambda module: partial(module.forward, power=2),
    "attribute": _attribute,
    "out of sight": _out_of_sight,
    "wrapped anew": lambda module: lambda x: nn.Sequential(module, nn.Tanh())(x),
}


def state_of(module):
    """Identities and values of all that the module holds."""

    def facts(thing):
        if not torch.is_tensor(thing):
            return repr(thing)
        grad = thing.grad if thing.is_leaf else None
        return id(thing), thing.data_ptr(), repr(thing.tolist()), thing.requires_grad, id(grad)

    return torch.get_rng_state().tolist(), [
        (type(each), name, [facts(item) for item in tree_leaves(value)])
        for each in module.modules()
        for name, value in vars(each).items()
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("factor", [0, 2])
def test_parameters_are_checked_however_the_module_is_reached(way, factor):
    assert gradcheck(WAYS[way](Gain()), leaf(4), strict=True)
    assert gradgradcheck(WAYS[way](Gain()), leaf(4), strict=True)
    for x in (leaf(4), leaf(4).detach()):
        error = failure_of(WAYS[way](Gain(factor)), x, strict=True)
        assert (error.check, error.cause) == ("parameters", "wrong_gradient")
        assert error.input.endswith(".weight")


def test_a_module_is_named_as_the_source_spells_it():
    gain = Gain(2)
    assert failure_of(lambda x: gain(x), leaf(4), strict=True).input == "gain.weight"
    assert failure_of(_out_of_sight(gain), leaf(4), strict=True).input == "Gain.weight"
    error = failure_of(lambda x, m: m(x), (leaf(4), gain), strict=True)
    assert error.input == "inputs[1].weight"


def test_a_checkpoint_recomputes_with_the_parameters_of_its_own_run():
    layer = nn.Linear(4, 2).double()
    func = partial(checkpoint, layer, use_reentrant=False)
    # In older versions of torch a checkpoint has no forward mode.
    assert gradcheck(func, leaf(4), strict=True, check_forward_ad=torch.__version__ >= (2, 13))


def test_a_module_that_each_call_builds_has_no_parameters_to_check():
    assert gradcheck(lambda x: nn.Linear(4, 2).double()(x), leaf(4), strict=True)


@pytest.mark.parametrize("hidden", [False, True])
def test_parameters_that_functional_call_sets_aside(hidden):
    module = nn.Linear(4, 2, bias=False)  # in float32, unlike its substitute
    fetch, before = {0: module}.get if hidden else lambda _: module, state_of(module)

    def func(x, weight):
        return torch.func.functional_call(fetch(0), {"weight": weight}, x)

    assert gradcheck(func, (leaf(4), leaf(2, 4)), strict=True, eps=1e-6)
    assert state_of(module) == before


@pytest.mark.parametrize("start", [torch.ones, torch.zeros, torch.eye])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_equal_parameters_hide_no_fault(start, is_wrong):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(start(3, 3, dtype=torch.float64))

        def forward(self, x):
            used = self.weight.detach().T if is_wrong else self.weight.detach()
            return x + x.detach() @ self.weight + (x - x.detach()) @ used

    layer = Layer()
    before = state_of(layer)
    assert gradcheck(layer, leaf(3))
    if is_wrong:
        assert "func.weight is jittered" in str(failure_of(layer, leaf(3), strict=True))
    else:
        assert gradcheck(layer, leaf(3), strict=True)
    assert state_of(layer) == before


class Calibrated(nn.Module):
    """Sets its scale from the first batch, and counts batches."""

    def __init__(self):
        super().__init__()
        self.scale, self.batches = nn.Parameter(torch.ones(4, dtype=torch.float64)), 0

    def forward(self, x):
        if not self.batches:
            self.scale.data = 1 / x.detach().std(0)
        self.batches += 1
        return (x * self.scale).sin()


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.log, self.cache = {}, [], SimpleNamespace(last=None)

    def forward(self, x):
        if x.shape not in self.tables:
            self.tables[x.shape] = x.detach().cos()
            self.register_buffer("mean", x.detach().mean())
        self.log.append(x.sum())
        self.cache.last = x
        return x.sin() * self.tables[x.shape] + self.mean


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.LSTMCell(4, 2).double(), None

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden[0]


class Decaying(Gain):
    """Every call writes to a buffer that its graph saves, and gives its weight new memory."""

    def __init__(self):
        super().__init__()
        self.register_buffer("decay", torch.tensor(1.0, dtype=torch.float64))

    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-9, 9)
        return x.sin() * self.weight * self.decay.mul_(0.9)


STATEFUL = {
    "calibrated": Calibrated,
    "tables": Tables,
    "recurrent": Recurrent,
    "decaying": Decaying,
    "batch norm": lambda: nn.BatchNorm1d(4).double(),
}


@pytest.mark.parametrize("options", [{}, {"strict": True, "check_interleaving": False}])
@pytest.mark.parametrize("way", ["itself", "forward", "out of sight", "wrapped anew"])
@pytest.mark.parametrize("name", STATEFUL)
def test_state_settles_for_the_check_and_is_rewound(name, way, options):
    module = STATEFUL[name]()
    before = state_of(module)
    assert gradcheck(WAYS[way](module), leaf(3, 4), **options)
    assert state_of(module) == before
    func = WAYS[way](module)
    error = failure_of(lambda x: func(scaled_gradient(x, 2)), leaf(3, 4), **options)
    assert error.cause == "wrong_gradient" and state_of(module) == before


@pytest.mark.filterwarnings("ignore:Lazy")
@pytest.mark.parametrize("way", ["itself", "out of sight"])
def test_a_lazy_module_stays_lazy_and_uses_no_draws(way):
    module = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).double()
    before = torch.get_rng_state()
    assert gradcheck(WAYS[way](module), leaf(5, 4), strict=True)
    assert torch.equal(torch.get_rng_state(), before) and module[0].has_uninitialized_params()
    assert module(leaf(3, 7)).shape == (3, 2) and type(module[0]) is nn.Linear


def test_a_function_that_converts_its_module_on_the_way():
    module = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    module[0].weight.grad = torch.ones(2, 4)
    before = state_of(module)
    assert gradcheck(lambda x: module.double().eval()(x), leaf(3, 4), strict=True)
    assert state_of(module) == before and module[0].weight.grad.dtype == torch.float32


def test_a_write_by_forward_is_not_blamed_on_backward():
    table, index = nn.Embedding(5, 3, max_norm=1).double(), torch.tensor([0, 3, 3])
    table.weight.data.mul_(9)
    before = state_of(table)
    assert gradcheck(lambda x: x * table(index), leaf(3), check_mutation=True)
    with gradconf.disable("parameters"):
        assert gradcheck(lambda x: x * table(index), leaf(3), strict=True)
    try:
        gradcheck(table, index, strict=True)
    except gradconf.CheckFailed as error:  # its rows lie on the edge of the ball: a kink
        assert error.check == "parameters" and error.cause != "mutation"
    assert state_of(table) == before


@gradconf.slow
def test_watching_a_compiled_module_gives_no_warning():
    module = torch.compile(Gain(2), backend="eager", fullgraph=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert failure_of(module, leaf(4), check_parameters=True).check == "parameters"
    assert not [each for each in caught if "hook" in str(each.message)]


def _module_samples():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_modules import module_db
    for info in module_db:
        torch.manual_seed(0)
        options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": True}
        sample = random.Random(info.name).choice(info.module_inputs_func(info, **options))
        built, given = sample.constructor_input, sample.forward_input
        if given is not None:
            yield info.module_cls(*built.args, **built.kwargs).double(), given.args, given.kwargs


@gradconf.slow
@pytest.mark.filterwarnings("ignore")
def test_no_trace_on_any_of_torchs_modules_however_the_check_ends():
    chance, endings = random.Random(0), []
    for module, args, kwargs in _module_samples():
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if any(map(nn.parameter.is_lazy, module.parameters())) or not tensors:
            continue
        for parameter in list(module.parameters())[::2]:
            parameter.grad = torch.ones_like(parameter)
        given = nn.Module()
        given.tensors = tensors
        before = state_of(module), state_of(given)
        for ending in ("plain", "wrong", "interrupted"):
            calls = iter(range(chance.randrange(1, 12) if ending == "interrupted" else 400))
            run = _out_of_sight(lambda call, module=module: module(*call[0], **call[1]))
            func = partial(_disturbed, run, calls, 1 + (ending == "wrong"))
            with contextlib.suppress(gradconf.CheckFailed, KeyboardInterrupt, ValueError):
                endings.append(ending)
                gradcheck(func, args, kwargs=kwargs, strict=True, check_forward_ad=False)
                endings.append(f"{ending} passed")
            assert (state_of(module), state_of(given)) == before, (module, ending)
            assert all(each.grad is None or (each.grad == 1).all() for each in module.parameters())
    assert endings.count("plain passed") > 0.7 * endings.count("plain") > 60
    assert endings.count("wrong passed") < 5


def _disturbed(run, calls, factor, *args, **kwargs):
    outputs = tree_leaves(run((args, kwargs)))
    if next(calls, None) is None:
        raise KeyboardInterrupt
    floats = [each for each in outputs if torch.is_tensor(each) and each.is_floating_point()]
    return [scaled_gradient(each, factor) for each in floats]


@pytest.mark.parametrize("order", [1, -1])
def test_nameless_modules_of_one_class_are_all_checked_at_second_order(order):
    class Bent(Gain):
        def forward(self, x):
            frozen = self.weight.detach()  # the first derivative is right, and does not move
            tangent = frozen.sin() + frozen.cos() * (self.weight - frozen)
            return x + (self.weight.sin() if self.factor == 1 else tangent)

    def model(*factors):
        return partial(lambda first, second, x: first(x) + second(x), *map(Bent, factors[::order]))

    assert gradgradcheck(model(1, 1), leaf(4), check_parameters=True)
    error = failure_of(model(0, 1), leaf(4), gradgradcheck, check_parameters=True)
    assert error.input == ("Bent.weight" if order > 0 else "Bent#2.weight")
