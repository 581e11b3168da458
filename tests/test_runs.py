"""How far two runs of one function may differ."""

import pytest
import torch

import gradconf
from gradconf import gradcheck
from tests.functions import counting, custom, failure_of, leaf, leaf_of

SCALES = [1e-9, 1e-3, 1, 1e9]
DTYPES = [torch.float64, torch.float32]


@pytest.fixture(autouse=True)
def _only_comparisons_of_runs(monkeypatch):
    monkeypatch.setattr("gradconf.call.Call.compare_jacobians", lambda *_: None)
    with gradconf.enable("noncontiguous"):
        yield


def off_when_strided(amount):
    """The identity, but that its last output moves by `amount` for an input with gaps."""

    def forward(x):
        y = x.clone()
        y[-1] += 0 if x.is_contiguous() else amount
        return y

    return custom(forward, lambda x, g: g)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", SCALES)
def test_the_scale_of_a_function_changes_no_verdict(scale, dtype):
    x = leaf_of([1, 0], dtype)
    assert gradcheck(lambda x: scale * off_when_strided(3e-6)(x), x)
    assert failure_of(lambda x: scale * off_when_strided(3e-5)(x), x).cause == "wrong_output"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_tensor_hides_no_fault_in_a_small_one(dtype):
    error = failure_of(lambda x: (1e9 * x, off_when_strided(0.01)(x)), leaf_of([1, 0], dtype))
    assert error.output == "output[1]"


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bfloat16])
@pytest.mark.parametrize("scale", SCALES)
def test_a_gradient_that_is_all_rounding_is_no_fault(scale, dtype):
    def func(x):
        return scale * (x - x.mean(0)).sum(), scale * x.softmax(1), scale * (x / x.sum()).sum()

    assert gradcheck(func, leaf(37, 41, dtype=dtype))


def test_a_tensor_of_zeros_is_allowed_the_rounding_of_the_others():
    inputs = leaf_of([1, 2]), leaf_of([0, 0])
    assert gradcheck(lambda x, y: (x * 1, off_when_strided(1e-15)(y)), inputs)
    assert failure_of(lambda x, y: (x * 1, off_when_strided(1e-4)(y)), inputs)


@pytest.mark.parametrize(
    ("dtype", "harmless"), [(torch.bfloat16, 0.01), (torch.float16, 0.002), (torch.float32, 1e-6)]
)
def test_rounding_is_allowed_for_each_tensors_own_dtype(dtype, harmless):
    x, y = leaf_of([1, 0], dtype), leaf_of([1, 0])
    assert gradcheck(lambda x, y: (off_when_strided(harmless)(x), y * 1), (x, y))
    assert failure_of(lambda x, y: (off_when_strided(30 * harmless)(x), y * 1), (x, y))
    assert failure_of(lambda x, y: (x * 1, off_when_strided(1e-4)(y)), (x, y))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bfloat16])
def test_a_set_tolerance_is_taken_at_its_word(dtype):
    x = leaf_of([1e-6, 0], dtype)
    for amount in (1e-12, 1e-10, 5e-8):
        verdicts = [
            gradcheck(off_when_strided(amount), x, atol=factor * amount, raise_exception=False)
            for factor in (0.01, 0.9, 1.1, 100)
        ]
        assert verdicts == [False, False, True, True]
    assert failure_of(off_when_strided(5e-8), x, atol=1e-13).cause == "wrong_output"
    assert failure_of(off_when_strided(1e-12), x, atol=1e-13).cause == "precision"


@pytest.mark.parametrize("culprit", [0, 37, 63])
@pytest.mark.parametrize(
    ("check", "words"), [("noncontiguous", "is strided"), ("partial_grads", "needs no gradient")]
)
def test_many_inputs_take_few_runs_and_the_culprit_is_named(check, words, culprit):
    def func(*terms, factor=1):
        usual = terms[culprit].is_contiguous() and terms[culprit].requires_grad
        return torch.stack(terms) * (1 if usual else factor)

    inputs, counted = [leaf(2, seed=n) for n in range(64)], counting(func)
    with gradconf.disable("noncontiguous"), gradconf.enable(check):
        assert gradcheck(counted, inputs) and counted.calls < 32
        error = failure_of(func, inputs, kwargs={"factor": 2})
    assert f"when inputs[{culprit}] {words}" in str(error)
