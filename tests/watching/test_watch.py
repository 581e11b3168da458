import gc
import random
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import gradconf
from gradconf.watching import recorder, trials
from tests.culprit import models
from tests.culprit.test_search import product, triple
from tests.functions import custom, leaf, sine, sine_without_jvp, wrong_sine


def worst(found):
    return [(each.name, each.check, each.cause) for each in found]


def test_real_bugs_come_first_however_apply_was_bound():
    with gradconf.watch() as found:
        wrong_sine(sine_without_jvp(sine(leaf(5)))).sum().backward()
    assert worst(found) == [
        ("WrongSine", "backward_ad", "wrong_gradient"),
        ("NoJvp", "forward_ad", "unsupported"),
        ("Sine", None, None),
    ]
    assert [each.name for each in found.bugs] == ["WrongSine"]
    line = str(found).splitlines()[1]
    assert all(each in line for each in ("WrongSine", "functions.py:", "wrong_gradient", "no grad"))
    assert "apply" not in vars(Function.__base__)


def test_operators_threads_and_checkpoints_are_seen():
    with gradconf.watch() as found:
        product([triple(leaf(3), shift=1), leaf(3)])
        checkpoint(wrong_sine, leaf(3), use_reentrant=True).sum().backward()
        thread = threading.Thread(target=sine, args=(leaf(2),))
        thread.start()
        thread.join()
    assert [each.name for each in found.bugs] == [
        "WrongSine",
        "culprits::product",
        "culprits::triple",
    ]
    assert len(found) == 4


def test_calls_that_need_no_gradient_do_not_count():
    with gradconf.watch() as found:
        wrong_sine(leaf(2).detach())
        with torch.no_grad():
            wrong_sine(leaf(2))
    assert not found and "No custom Function" in str(found)


def test_a_training_step_is_the_same_when_watched():
    noisy = custom(lambda x: x + torch.rand(()) + 0 * random.random(), lambda x, g: g)

    def step():
        model, x = models.planted(models.ResNet, None, torch.float32, width=2)
        torch.manual_seed(0)
        random.seed(0)
        noisy(model(x)).square().sum().backward()
        return model

    def state(model):
        tensors = (*model.state_dict().values(), *(each.grad for each in model.parameters()))
        return [each.tolist() for each in tensors], torch.rand(1).item(), random.random()

    plain = state(step())
    with gradconf.watch() as found:
        model = step()
    assert state(model) == plain
    assert len(found) == 4 and not found.bugs


def test_arguments_are_kept_as_they_were_and_graphs_are_not():
    only_below_ten = custom(torch.clone, lambda x, g: g * (x > 10))
    with gradconf.watch() as found:
        x = leaf(3) * 1
        only_below_ten(x)
        x.add_(100)
        alive = weakref.ref(x)
        del x
        gc.collect()
        assert alive() is None
    assert found.bugs


def test_a_fault_in_one_form_of_call_is_found():
    only_matrices = custom(torch.clone, lambda x, g: g * x.dim())
    with gradconf.watch() as found:
        for x in [leaf(3)] * 9 + [leaf(2, 2)]:
            only_matrices(x)
    assert found.bugs and (found[0].calls, found[0].checked) == (10, 2)


def test_one_call_without_a_gradient_is_no_finding_beside_others():
    ramp = custom(torch.relu, lambda x, g: g * (x > 0))
    with gradconf.watch(check_forward_ad=False) as found:
        ramp(-leaf(2).abs() - 1)
        ramp(leaf(3).abs() + 1)
    assert worst(found) == [("Custom", None, None)]


def test_a_slow_function_keeps_what_was_found_in_its_time(monkeypatch):
    spent = []  # each jvp takes a minute
    slow = custom(torch.clone, lambda x, g: 2 * g, lambda x, t: spent.append(60) or t.clone())
    monkeypatch.setattr(trials, "monotonic", lambda: sum(spent))
    with gradconf.watch() as found:
        slow(leaf(9))
    assert found.bugs and "too_large" in {each.cause for each in found[0].findings}
    assert len(spent) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="newer versions have no tracer")
def test_a_trace_is_the_same_when_watched():
    with gradconf.watch() as found:
        traced = torch.jit.trace(sine, leaf(3))
    assert len(list(traced.graph.nodes())) == 1 and found[0].calls


def test_memory_is_bounded_and_smaller_calls_win(monkeypatch):
    monkeypatch.setattr(recorder, "CALL_BYTES", 800)
    monkeypatch.setattr(recorder, "ALL_BYTES", 3000)
    monkeypatch.setattr(recorder, "_SMALL_BYTES", 80)
    with (kept := recorder.Recorder()).recording():
        for size in (101, 93, 92, 91, 90, 89, 5):
            sine(leaf(size))
        wrong_sine(leaf(100))
    ours, other = kept.seen.values()
    assert sorted(each.size // 8 for each in ours.samples.values()) == [5, 90, 91, 92]
    assert not other.samples and "fill" in other.refusal


def test_what_cannot_be_checked_says_so():
    resources = [1]
    needy = custom(lambda x: x * resources[0], lambda x, g: g, name="Needy")
    with gradconf.watch() as found:
        needy(leaf(2))
        resources.clear()
        sine(leaf(0))
    assert [each.checked for each in found] == [0, 0]
    assert "Needy was not checked: it raised" in str(found) and "were empty" in str(found)


def test_half_precision_is_decided_in_double():
    slightly = custom(torch.sin, lambda x, g: 1.01 * g * x.cos())
    with gradconf.watch(check_forward_ad=False) as found:
        slightly(sine(leaf(6, dtype=torch.bfloat16)))
    assert [each.cause for each in found] == ["wrong_gradient", None]


def test_a_parameter_that_is_also_reached_through_code_is_no_false_alarm():
    class Adjoint(Function):
        @staticmethod
        def forward(ctx, layer, x, weight):
            ctx.save_for_backward(x, weight)
            ctx.layer = layer
            return layer(x)

        @staticmethod
        def backward(ctx, g):
            x, weight = ctx.saved_tensors
            with torch.enable_grad():
                y = ctx.layer(x := x.detach().requires_grad_())
            return None, *torch.autograd.grad(y, (x, weight), g, allow_unused=True)

    layer = nn.Linear(2, 2, bias=False).double()
    with gradconf.watch() as found:
        Adjoint.apply(layer, leaf(3, 2), layer.weight)
    assert found[0].checked and not found[0].faults


def test_it_says_which_functions_a_gradcheck_reaches():
    with gradconf.watch() as found:
        gradconf.gradcheck(lambda x: sine(x).exp(), leaf(2), strict=True)
        torch.autograd.gradcheck(sine_without_jvp, leaf(2))  # noqa: GC001
        wrong_sine(leaf(2))
    assert {each.name: (each.reached, each.calls) for each in found} == {
        "Sine": (True, 1),
        "NoJvp": (True, 1),
        "WrongSine": (False, 1),
    }


def test_the_scope_of_the_call_applies():
    with gradconf.watch() as found, gradconf.disable("forward_ad"):
        sine_without_jvp(leaf(2))
    assert worst(found) == [("NoJvp", None, None)]


def test_an_error_in_the_block_passes_through():
    with pytest.raises(KeyError), gradconf.watch() as found:
        wrong_sine(leaf(2))
        raise KeyError
    assert not found and "apply" not in vars(Function.__base__)


def test_state_in_attributes_and_in_arguments_is_put_back():
    class Fused(Function):
        @staticmethod
        def forward(ctx, weight, state):
            state.steps.add_(1)
            state.history.append(state.count)
            state.count += 1
            ctx.main_grad = weight.main_grad
            return weight * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.main_grad += grad
            return 2 * grad, None

    weight = nn.Parameter(leaf(3).detach())
    weight.main_grad = torch.zeros_like(weight)
    state = types.SimpleNamespace(steps=torch.zeros(()), history=[], count=0)
    with gradconf.watch() as found:
        Fused.apply(weight, state).sum().backward()
    assert found[0].checked
    assert weight.main_grad.tolist() == [1, 1, 1]
    assert (state.steps.item(), state.history, state.count) == (1, [0], 1)
