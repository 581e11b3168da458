"""More kernels in the manner of `tests.kernels`, to which no rule or constant has been fitted.

Keep it so: tune on the others. Every fault is one of logic. The labels are model-labelled.
"""

import torch
import torch.nn.functional as F

from tests.kernels import Trial, fused, whole_blocks

GROUPS, WINDOW, CAP, SMOOTHING = 4, 24, 20.0, 0.1


def rotary(x, angle):
    first, second = x.chunk(2, -1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _rotary(fault, stored):
    def backward(g, y, x, angle):
        if fault == "last position":
            angle = torch.cat([angle[:-1], angle[-2:-1]])
        cos, sin = stored(angle.cos()), stored(angle.sin())
        first, second = g.chunk(2, -1)
        back = sin if fault == "one sign" else -sin
        dx = torch.cat([first * cos + second * sin, second * cos + first * back], -1)
        if fault == "last pair":
            dx[..., -1] = g[..., -1]
        return dx, None

    return backward


def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up


def _geglu(fault, stored):
    def backward(g, y, gate, up):
        root, cubic = (2 / torch.pi) ** 0.5, 0.044715
        t = (root * (gate + cubic * gate**3)).tanh()
        inner = root * (1 + {"no 3": 1, "2 for 3": 2}.get(fault, 3) * cubic * gate**2)
        slope = 0.5 * (1 + t) + 0.5 * gate * (1 - t * t) * inner
        value = gate * (1.702 * gate).sigmoid() if fault == "quick gelu" else 0.5 * gate * (1 + t)
        return stored(g * up) * slope, g * stored(value)

    return backward


def group_norm(x, weight):
    return F.group_norm(x, GROUPS, weight)


def _group_norm(fault, stored):
    def backward(g, y, x, weight):
        rows, h = (each.reshape(len(x), GROUPS, -1) for each in (x, g * weight[:, None]))
        mean, count = stored(rows.mean(-1, True)), rows.shape[-1]
        inverse = stored((rows.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt())
        if fault == "first group's statistics":
            inverse[:, -1] = inverse[:, 0]
        normal = (rows - mean) * inverse
        end = whole_blocks(count - 1) if fault == "tail of the sums" else count
        sums = h[..., :end].sum(-1, True) + normal * (h * normal)[..., :end].sum(-1, True)
        dx = (h - sums / (x.shape[-1] if fault == "count of a channel" else count)) * inverse
        terms = (g * normal.view_as(x))[..., : -1 if fault == "last position" else None]
        return dx.view_as(x), terms.sum((0, 2))

    return backward


def capped_loss(logits, target):
    return F.cross_entropy(CAP * (logits / CAP).tanh(), target, label_smoothing=SMOOTHING)


def _capped_loss(fault, stored):
    def backward(g, y, logits, target):
        t, width = (logits / CAP).tanh(), logits.shape[1]
        d = (CAP * t).softmax(-1) - SMOOTHING / width * (fault != "no smoothing term")
        d[torch.arange(len(d)), target] -= 1 - SMOOTHING * (fault != "whole target")
        d = d if fault == "no slope of the cap" else d * (1 - t * t)
        if fault == "tail columns":
            d[:, whole_blocks(width) :] = 0
        return stored(d / len(d)) * g, None

    return backward


def _convolved(x, taps):
    return F.conv1d(F.pad(x, (taps.shape[1] - 1, 0)), taps[:, None], groups=len(taps))


def causal_convolution(x, taps):
    return F.silu(_convolved(x, taps))


def _causal_convolution(fault, stored):
    def backward(g, y, x, taps):
        z, width, length = stored(_convolved(x, taps)), taps.shape[1], x.shape[-1]
        dz = g * z.sigmoid() * (1 + z * (1 - z.sigmoid()))
        ahead = F.pad(dz, (0, width - 1), "circular" if fault == "wraps around" else "constant")
        windows = ahead.unfold(-1, width, 1).clone()
        if fault == "no halo":
            windows[:, :, whole_blocks(length) - 1, 1:] = 0
        behind = F.pad(x, (width - 1, 0), "replicate" if fault == "edge padding" else "constant")
        dtaps = (behind.unfold(-1, width, 1) * dz[..., None]).sum((0, 2))
        return (windows * taps.flip(1)[:, None]).sum(-1), dtaps

    return backward


def added_norm(x, residual, weight):
    return F.rms_norm(x + residual, weight.shape, 1 + weight, 1e-6)


def _added_norm(fault, stored):
    def backward(g, y, x, residual, weight):
        total, width = stored(x + residual), x.shape[-1]
        epsilon = 0.1 if fault == "root of epsilon's root" else 1e-6
        inverse = (total.square().mean(-1, True) + epsilon).rsqrt()
        normal, h = total * inverse, stored(g * (1 + weight))
        terms = (h * normal)[..., : whole_blocks(width) if fault == "tail of the sum" else width]
        count = 2 ** (width - 1).bit_length() if fault == "block for width" else width
        dx = (h - normal * terms.sum(-1, True) / count) * inverse
        rows = (g * stored(normal)).flatten(0, 1)[: -1 if fault == "last row" else None]
        return dx, dx, rows.sum(0)

    return backward


def _window(length, reach=WINDOW):
    return torch.ones(length, length, dtype=torch.bool).tril().triu(1 - reach)


def windowed_attention(q, k, v):
    """All heads share one key and one value."""
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(~_window(len(k)), -torch.inf).softmax(-1) @ v


def _windowed_attention(fault, stored):
    def backward(g, y, q, k, v):
        scale = q.shape[-1] ** -0.5
        scores = q @ k.mT * scale
        total = scores.masked_fill(~_window(len(k)), -torch.inf).logsumexp(-1, True)
        p = (scores - total).exp() * _window(len(k), WINDOW - (fault == "short window"))
        delta = (g * y)[..., : -1 if fault == "last feature" else None].sum(-1, True)
        ds = stored(p * (g @ v.mT - delta) * scale)
        dv = (stored(p).mT @ g)[: -1 if fault == "last head" else None].sum(0)
        return ds @ k, (ds.mT @ q).sum(0), dv

    return backward


def biased_product(x, weight, bias):
    return F.linear(x, weight, bias).tanh()


def _biased_product(fault, stored):
    def backward(g, y, x, weight, bias):
        dz = stored(g * (1 - y * y))
        pairs = zip(dz.tensor_split(3), x.tensor_split(3), strict=True)
        partial = [stored(each.T @ rows) for each, rows in pairs]
        if fault == "overlapping splits":
            partial.append(dz[:1].T @ x[:1])
        end = -1 if fault == "last feature" else None
        dbias = (g if fault == "bias before tanh" else dz).sum(0)
        return dz[:, :end] @ weight[:end], sum(partial), dbias

    return backward


def scaled_softmax(x, mask):
    return (x * 0.7 + mask).softmax(-1)


def _scaled_softmax(fault, stored):
    def backward(g, y, x, mask):
        width = x.shape[-1]
        end = {"tail of the sum": whole_blocks(width), "last term": -1}.get(fault)
        along = (g * y)[..., :end].sum(-1, True)
        dx = y * (g - along) * (0.5**0.5 if fault == "another scale" else 0.7)
        return dx, None

    return backward


def trials(dtype, seed, *, large=False):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, mean=0.0, spread=1.0):
        values = mean + spread * torch.randn(shape, generator=generator)
        return values.to(dtype).requires_grad_()

    rows, width, length = (131, 1100, 300) if large else (13, 90, 50)
    labels = torch.randint(width, (rows,), generator=generator)
    angles = torch.arange(length)[:, None] * 100 ** -torch.linspace(0, 1, 16)
    families = {
        rotary: (
            (normal(3, length, 32), (angles % (2 * torch.pi)).to(dtype)),
            "last position, one sign, last pair",
        ),
        geglu: ((normal(rows, width), normal(rows, width)), "no 3, 2 for 3, quick gelu"),
        group_norm: (
            (normal(3, 12, length, mean=0.3), normal(12, mean=1, spread=0.2)),
            "first group's statistics, tail of the sums, count of a channel, last position",
        ),
        capped_loss: (
            (normal(rows, width, spread=3), labels),
            "no smoothing term, whole target, no slope of the cap, tail columns",
        ),
        causal_convolution: (
            (normal(2, 10, length), normal(10, 4, spread=0.5)),
            "wraps around, no halo, edge padding",
        ),
        added_norm: (
            (normal(2, rows, width), normal(2, rows, width), normal(width, spread=0.1)),
            "root of epsilon's root, tail of the sum, block for width, last row",
        ),
        windowed_attention: (
            (normal(3, length, 32), normal(length, 32), normal(length, 32)),
            "short window, last feature, last head",
        ),
        biased_product: (
            (normal(rows, 40), normal(length, 40, spread=0.15), normal(length, spread=0.1)),
            "overlapping splits, last feature, bias before tanh",
        ),
        scaled_softmax: (
            (normal(2, rows, width, spread=2), normal(width).detach()),
            "tail of the sum, last term, another scale",
        ),
    }
    for reference, (inputs, faults) in families.items():
        name = reference.__name__
        for fault in (None, *faults.split(", ")):
            backward = globals()[f"_{name}"](fault, lambda t: t.to(dtype).to(t.dtype))
            yield Trial(name, fault, fused(reference, backward), reference, inputs)
