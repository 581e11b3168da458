"""What other devices need, tried on stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from gradconf import gradcheck, gradgradcheck
from gradconf.function import space
from tests.functions import failure_of, leaf, scaled_gradient, sine, with_entries, wrong_jvp
from tests.stand_in import DEVICE, stand_in


@pytest.fixture(params=["small", "large"])
def _either_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(space, "LARGEST_ON_THE_HOST", 0)


def with_a_cast(x):
    return x.half().float().sin()


@pytest.mark.usefixtures("_either_size")
def test_a_device_without_float64():
    with stand_in(has_float64=False):
        x = leaf(12, dtype=torch.float32, device=DEVICE)
        assert gradcheck(torch.sin, x, check_noncontiguous=True, check_mutation=True)
        assert failure_of(lambda x: scaled_gradient(x, 2).sin(), x).cause == "wrong_gradient"
        error = failure_of(with_a_cast, x)
    assert error.cause == "precision" and "float16" in str(error)


def require_the_usual_verdicts(x, with_a_wrong_entry):
    assert gradcheck(sine, x, check_forward_ad=True)
    assert gradgradcheck(sine, x)
    assert failure_of(wrong_jvp, x, check_forward_ad=True).check == "forward_ad"
    failure = failure_of(with_a_wrong_entry, x)
    assert (failure.cause, failure.input_index) == ("wrong_gradient", (5,))


@pytest.mark.usefixtures("_either_size")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_tensors_of_a_device_never_meet_those_of_the_cpu(dtype):
    with stand_in():
        x = leaf(12, dtype=dtype, device=DEVICE)
        require_the_usual_verdicts(x, with_entries(torch.sin, {(3, 5): 0.5}))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_default_device_is_not_used(dtype):
    x, faulty = leaf(12, dtype=dtype), with_entries(torch.sin, {(3, 5): 0.5})
    with torch.device("meta"):
        require_the_usual_verdicts(x, faulty)


def test_a_small_check_seldom_waits_for_the_device():
    with stand_in() as traffic:
        assert gradcheck(sine, leaf(100, device=DEVICE))
        with pytest.raises(RuntimeError, match="same device"):
            leaf(3, device=DEVICE) + leaf(3, device="cpu")
    assert 0 < traffic["synchronisations"] < 20


def test_the_suite_takes_a_device(pytester, write):
    write("conftest.py", "from tests.conftest import _on_the_device, pytest_addoption")
    write(
        "test_it.py",
        """
        from tests.functions import gradconf, leaf, leaf_of, torch
        from tests.stand_in import DEVICE

        def test_it():
            inputs = leaf(2), leaf_of([1, 2]), torch.ones(2).double()
            assert {each.device for each in inputs} == {DEVICE}
            assert gradconf.gradcheck(torch.addcmul, inputs)
        """,
    )
    pytester.runpytest("--device=stand-in").assert_outcomes(passed=1)


@pytest.mark.parametrize("is_started", [True, False])
@pytest.mark.parametrize("name", ["xpu", torch._C._get_privateuse1_backend_name()])
def test_generators_of_devices_that_hold_no_input(name, is_started, monkeypatch):
    if name != "xpu":  # torch parses this name only once a backend has claimed it
        monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "ipu")
        name = "ipu"
    generators, started = [torch.Generator(), torch.Generator()], [is_started]
    backend = SimpleNamespace(
        is_initialized=lambda: started[-1],
        device_count=lambda: 2,
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    monkeypatch.setitem(vars(torch), name, backend)

    def func(x):
        started.append(True)
        return x * torch.rand(3, generator=generators[1])

    before = generators[1].get_state()
    assert gradcheck(func, leaf(3))
    assert torch.equal(generators[1].get_state(), before) == is_started
