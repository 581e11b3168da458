import pytest
import torch

from gradconf import gradcheck
from tests.functions import failure_of, leaf


@pytest.mark.parametrize(("residue", "passes"), [(1e-30, True), (1e-10, True), (1e-4, False)])
def test_a_solver_may_leave_another_residue_in_a_gradient_of_zero(residue, passes):
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, unused):
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g, g * (1e-31 if ctx.needs_input_grad[0] else residue)

    options = {"check_partial_grads": True, "raise_exception": False}
    assert gradcheck(Adjoint.apply, (leaf(3), leaf(3)), **options) is passes


def test_a_function_that_differentiates_whatever_needs_a_gradient_has_no_bug():
    def slopes(a, b):
        free = [each for each in (a, b) if each.requires_grad]
        return torch.cat(torch.autograd.grad((a * b).sin().sum(), free, create_graph=True))

    def other_kernel(a, b):
        return a * b if a.requires_grad else a + b

    inputs = leaf(3), leaf(3)
    assert failure_of(slopes, inputs, check_partial_grads=True).cause == "unsupported"
    assert failure_of(other_kernel, inputs, check_partial_grads=True).cause == "wrong_output"
