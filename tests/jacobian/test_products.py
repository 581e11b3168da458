"""The passes that a comparison with a twin makes."""

import pytest
import torch

from gradconf import gradcheck
from tests.functions import counting, custom, failure_of
from tests.test_twins import narrow


def test_a_large_kernel_gets_four_backward_passes():
    backward = counting(lambda x, g: g * 2)
    assert gradcheck(
        custom(lambda x: x * 2, backward), narrow(2**20 + 1), reference=lambda x: x * 2
    )
    assert backward.calls == 4


@pytest.mark.parametrize("size", [2**15, 2**20 + 1])
def test_a_shortcut_for_zeros_in_a_large_kernel(size):
    func = custom(torch.clone, lambda x, g: g * (3 * g.count_nonzero() > g.numel()))
    assert "sparse" in str(failure_of(func, narrow(size), reference=torch.clone))


def test_the_passes_for_many_outputs_are_limited():
    def passes(count):
        backward = counting(lambda x, g: g)
        func = custom(torch.clone, backward)
        options = {"reference": torch.unbind, "check_undefined_grad": False}
        assert gradcheck(lambda x: func(x).unbind(), narrow(count), **options)
        return backward.calls

    assert passes(64) == passes(16) == passes(2) + 14
