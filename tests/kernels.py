"""Operators written as fused kernels are: narrow tensors, float32 sums, blocks of a fixed size.

A kernel whose fault is `None` is right. Every fault is one of logic. The labels are model-labelled.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

BLOCK = 16


class Trial(NamedTuple):
    name: str
    fault: str | None
    kernel: object
    reference: object
    inputs: tuple


def fused(forward, backward):
    """`forward(*inputs)` and `backward(grad, output, *inputs)` get float32 or more."""

    def load(tensor):
        is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
        return tensor.float() if is_narrow else tensor

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output = forward(*map(load, inputs)).to(inputs[0].dtype)
            ctx.save_for_backward(output, *inputs)
            return output

        @staticmethod
        def backward(ctx, grad):
            output, *inputs = ctx.saved_tensors
            found = backward(load(grad), load(output), *map(load, inputs))
            return tuple(g if g is None else g.to(x.dtype) for g, x in zip(found, inputs))  # noqa: B905

    return Kernel.apply


def whole_blocks(length):
    return length // BLOCK * BLOCK


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def layer_norm_kernel(fault, dtype):
    def backward(g, y, x, weight, bias):
        centred = x - x.mean(-1, True)
        inverse = (centred.square().mean(-1, True) + 1e-5).rsqrt()
        normal, scaled = centred * inverse, g if fault == "no weight" else g * weight
        shift = scaled.mean(-1, True) * (fault != "no shift term")
        dx = (scaled - shift - normal * (scaled * normal).mean(-1, True)) * inverse
        if fault == "one row twice":
            dx[-1] *= 2
        if fault == "one element":
            dx.view(-1)[dx[len(dx) // 2].abs().argmax() + len(dx) // 2 * dx.shape[1]] *= 0.75
        rows = slice(whole_blocks(len(x)) if fault == "tail rows" else None)
        return dx, (g * normal)[rows].sum(0), g[1 if fault == "first row" else 0 :].sum(0)

    return fused(layer_norm, backward)


def swiglu(gate, up):
    return F.silu(gate) * up


def swiglu_kernel(fault, dtype):
    def backward(g, y, gate, up):
        s = gate.sigmoid()
        slope = s if fault == "sigmoid for slope" else s + gate * s * (1 - s)
        if fault == "cut off early":
            slope = slope * (gate > -3)
        dup = g * (gate * s).to(dtype)
        if fault == "tail columns":
            dup[:, whole_blocks(dup.shape[1]) :] = 0
        return g * up * slope, dup * (0.97 if fault == "3%" else 1)

    return fused(swiglu, backward)


def attention(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def attention_kernel(fault, dtype):
    """Like flash attention, it rounds the operands of its products, and reads its own output."""

    def backward(g, y, q, k, v):
        scale, rounded = q.shape[-1] ** -0.5, lambda t: t.to(dtype).to(t.dtype)
        seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
        scores = q @ k.mT * scale
        p = (scores - scores.masked_fill(~seen, -torch.inf).logsumexp(-1, True)).exp()
        p = p.where(seen.tril(-1) if fault == "no diagonal" else seen, 0)
        delta = (g * y).sum(-1, True)
        if fault == "stale delta":
            delta[:, -1] = delta[:, -2]
        ds = rounded(p * (g @ v.mT - delta)) * scale
        queries = slice(whole_blocks(q.shape[-2]) if fault == "tail queries" else None)
        dq = ds @ k
        if fault == "last key":
            dq = ds[..., :-1] @ k[:, :-1]
        return dq, ds[:, queries].mT @ q[:, queries], rounded(p).mT @ g

    return fused(attention, backward)


def distillation(student, teacher):
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def distillation_kernel(fault, dtype):
    def backward(g, y, student, teacher):
        p, target = student.softmax(-1), teacher.softmax(-1)
        if fault == "tail of the sum":
            p = student.exp() / student[:, : whole_blocks(p.shape[1])].exp().sum(-1, True)
        if fault == "small terms dropped":
            p = p * (p > 0.05 / p.shape[1])
        return (p - target) * g / (len(p) + (fault == "one row too many")), None

    return fused(distillation, backward)


def perceptron(x, first, second):
    return (x @ first).relu() @ second


def perceptron_kernel(fault, dtype):
    def backward(g, y, x, first, second):
        hidden = x @ first
        dh = (g @ second.T * (hidden > (0.1 if fault == "threshold" else 0))).to(dtype).to(g.dtype)
        rows = slice(-1 if fault == "last row" else None)
        return dh @ first.T, x[rows].T @ dh[rows], hidden.relu().to(dtype).to(g.dtype).T @ g

    return fused(perceptron, backward)


def scan(x, decay):
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(states[-1] * decay[:, step] + x[:, step])
    return torch.stack(states, 1)


def scan_kernel(fault, dtype):
    def backward(g, y, x, decay):
        dx, length = g.clone(), x.shape[1]
        for step in reversed(range(length - 1)):
            if not (fault == "no carry" and step == whole_blocks(length) - 1):
                dx[:, step] += dx[:, step + 1] * decay[:, step + (fault != "shifted decay")]
        before = y.roll(1, 1)
        if fault != "wraps around":
            before[:, 0] = 0
        return dx, dx * before

    return fused(scan, backward)


def trials(dtype, seed, *, large=False):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, mean=0.0, spread=1.0):
        values = mean + spread * torch.randn(shape, generator=generator, dtype=torch.float64)
        return values.to(dtype).requires_grad_()

    rows, width, length = (261, 1027, 259) if large else (21, 75, 43)
    families = [
        (
            layer_norm,
            (normal(rows, width, mean=0.5), normal(width, mean=1, spread=0.2), normal(width)),
            "no weight, no shift term, one row twice, one element, tail rows, first row",
        ),
        (
            swiglu,
            (normal(rows, width, spread=2), normal(rows, width)),
            "sigmoid for slope, cut off early, tail columns, 3%",
        ),
        (
            attention,
            tuple(normal(2, length, 16) for _ in range(3)),
            "no diagonal, stale delta, tail queries, last key",
        ),
        (
            distillation,
            (normal(19, width * 2, spread=2), normal(19, width * 2, spread=2).detach()),
            "tail of the sum, small terms dropped, one row too many",
        ),
        (
            perceptron,
            (normal(rows, 32), normal(32, length, spread=0.2), normal(length, 8)),
            "threshold, last row",
        ),
        (
            scan,
            (normal(3, 43, 5), normal(3, 43, 5, mean=0.8, spread=0.1)),
            "no carry, shifted decay, wraps around",
        ),
    ]
    for reference, inputs, faults in families:
        for fault in (None, *faults.split(", ")):
            name = reference.__name__
            yield Trial(name, fault, globals()[f"{name}_kernel"](fault, dtype), reference, inputs)
