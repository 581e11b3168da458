"""A custom softplus whose backward forgets large inputs. Torch's fast mode passes it."""

import torch

import gradconf


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.where(x > 20, x, x.exp().log1p())

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return torch.where(x > 20, 0, grad * x.sigmoid())  # the bug: 0 should be grad


x = torch.linspace(-5, 5, 100_000, dtype=torch.float64).view(100, 1000)
x[3, 17] = 25
try:
    gradconf.gradcheck(Softplus.apply, (x.requires_grad_(),))
except gradconf.CheckFailed as failure:
    print(failure)
else:
    raise SystemExit("the bug was missed")
