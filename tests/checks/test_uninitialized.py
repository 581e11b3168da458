import pytest
import torch

from gradconf import gradcheck, gradgradcheck
from tests.checks.helpers import STRICT, alone, in_each_dtype
from tests.functions import custom, failure_of, leaf


def head(allocate):
    def backward(x, g):
        result = allocate(x)
        result[:3] = g * x[:3].cos()
        return result

    return custom(lambda x: x[:3].sin(), backward)


@in_each_dtype
def test_an_unwritten_gradient_is_located(dtype):
    error = failure_of(head(torch.empty_like), leaf(5, dtype=dtype), **alone("uninitialized"))
    assert (error.check, error.cause) == ("uninitialized", "wrong_gradient")
    assert error.input_index == (3,) and "(and 1 more)" in str(error)
    assert gradcheck(head(torch.zeros_like), leaf(5, dtype=dtype), **alone("uninitialized"))


def test_it_speaks_first_even_when_old_memory_holds_nan():
    for _ in range(10):
        assert failure_of(head(torch.empty_like), leaf(300), **STRICT).check == "uninitialized"


def test_second_order():
    error = failure_of(head(torch.empty_like), leaf(5), gradgradcheck, check_uninitialized=True)
    assert error.check == "uninitialized"
    assert gradgradcheck(head(torch.zeros_like), leaf(5), check_uninitialized=True)


@pytest.mark.parametrize(
    "garbage",
    [
        lambda x: x.new_empty(4),
        lambda x: x.new_empty(4) * 0,
        lambda x: x.new_empty(4).nan_to_num(7),
        lambda x: torch.empty(4, dtype=torch.int32).double(),
    ],
)
def test_an_output_that_reads_garbage(garbage):
    error = failure_of(lambda x: x + garbage(x), leaf(4), **STRICT)
    assert (error.check, error.cause, error.output) == ("uninitialized", "wrong_output", "output")


def test_an_unwritten_index():
    def pick(x):
        index = torch.empty(2, dtype=torch.int64)
        return x[index if torch.are_deterministic_algorithms_enabled() else [0, 0]]

    assert "largest integer" in str(failure_of(pick, leaf(3), **STRICT))


def test_what_is_not_unwritten_memory_passes_and_no_mode_stays_on():
    def refuses(x):
        assert not torch.are_deterministic_algorithms_enabled()
        return x.sin()

    for func in (torch.sqrt, refuses, lambda x: torch.empty_like(x).copy_(x)):
        assert gradcheck(func, leaf(6), **alone("uninitialized"))
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory
