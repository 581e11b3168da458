"""Real models with custom Functions and harmless cuts, and a fault that can be planted in them."""

import linecache
import re
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional

import gradconf

SITES = 6  # in each model


class Silu(Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.save_for_backward(x)
        ctx.error = error
        return functional.silu(x)

    @staticmethod
    def backward(ctx, g):  # fault: Silu
        (x,) = ctx.saved_tensors
        s = x.sigmoid()
        return g * s * (1 + (1 - ctx.error) * x * (1 - s)), None


class Normalise(Function):
    @staticmethod
    def forward(ctx, x, error):
        scale = x.square().mean(-1, keepdim=True).add(1e-3).rsqrt()
        ctx.save_for_backward(x, scale)
        ctx.error = error
        return x * scale

    @staticmethod
    def backward(ctx, g):  # fault: Normalise
        x, scale = ctx.saved_tensors
        along = (g * x).mean(-1, keepdim=True) * scale**2
        return scale * (g - (1 - ctx.error) * x * along), None


class Gate(Function):
    @staticmethod
    def forward(ctx, x, gate, error):
        ctx.save_for_backward(x, gate.sigmoid())
        ctx.error = error
        return x * gate.sigmoid()

    @staticmethod
    def backward(ctx, g):  # fault: Gate
        x, s = ctx.saved_tensors
        return g * s, g * x * s * (1 - s + ctx.error * s), None


class Fault(NamedTuple):
    kind: str
    site: int
    size: float = 1.0


def spoilt(x, kind, size):
    """Nearly `x`, by way of a fault of this kind."""
    if kind == "detach":
        return x + size * x.tanh().detach()  # fault: detach
    if kind == "data":
        return x + size * x.sin().data  # fault: data
    if kind == "item":
        return x + size * x.cos() * x.flatten()[2].item()  # fault: item
    if kind == "numpy":
        return x + size * torch.from_numpy(x.numpy(force=True) / 2)  # fault: numpy
    if kind == "tensor":
        return x + size * torch.tensor([x.flatten()[1]], dtype=x.dtype)  # fault: tensor
    if kind == "no_grad":
        with torch.no_grad():
            spread = x.std(-1, keepdim=True)  # fault: no_grad
        return x / (1 + size * spread)
    x = x.clone()
    x.register_hook(lambda g: None if g is None else g * (1 - size / 2))  # fault: hook
    return x


KINDS = ("function",) * 4 + ("detach", "data", "item", "numpy", "tensor", "no_grad", "hook")


class Model(nn.Module):
    fault = guilty = None

    def at(self, site, function, *inputs):
        """A call of a Function, where the fault may be."""
        kind, planted_at, size = self.fault or Fault("", -1)
        if planted_at != site:
            return function.apply(*inputs, 0.0)
        self.guilty = function.__name__ if kind == "function" else kind
        if kind == "function":
            return function.apply(*inputs, size)
        return spoilt(function.apply(*inputs, 0.0), kind, size)


def softmax(x):
    e = (x - x.amax(-1, keepdim=True).detach()).exp()
    return e / e.sum(-1, keepdim=True)


def logged(x):
    """What training code does on the side."""
    with torch.no_grad():
        scale = x.abs().max() + 1
    shift = x.mean().item()
    x = (x / scale - shift + shift) * scale
    if x.requires_grad:
        x.register_hook(lambda g: None)
    return x


class Transformer(Model):
    def __init__(self, width):
        super().__init__()
        self.shape = (2, 5, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.at(0, Normalise, x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = self.at(1, Normalise, heads[0]), self.at(2, Normalise, heads[1]), heads[2]
        mixed = (softmax(q @ k.mT / k.shape[-1] ** 0.5) @ v).transpose(1, 2).flatten(2)
        x = logged(x + self.at(3, Gate, self.out(mixed), x))
        return x + self.down(self.at(5, Silu, self.up(self.at(4, Normalise, x))))


class ResNet(Model):
    def __init__(self, width):
        super().__init__()
        self.shape = (2, width, 4, 4)
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
            for _ in range(2)
        )

    def forward(self, x):
        y = self.at(1, Silu, self.first(self.at(0, Normalise, x)))
        y = self.at(2, Normalise, self.second(logged(y)))
        y = self.at(
            4, Gate, y, self.at(3, Silu, softmax(y.mean((2, 3))))[..., None, None].expand_as(y)
        )
        return self.at(5, Silu, x + y)


class Lstm(Model):
    def __init__(self, width):
        super().__init__()
        self.shape = (4, 2, width)
        self.gates = nn.Linear(2 * width, 4 * width)

    def forward(self, xs):
        h = c = torch.zeros_like(xs[0])
        outputs = []
        for x in xs:
            i, f, g, o = self.gates(torch.cat([self.at(0, Normalise, x), h], -1)).chunk(4, -1)
            c = self.at(1, Gate, c, f) + self.at(2, Gate, self.at(3, Silu, g), i)
            h = logged(self.at(4, Gate, c.tanh(), o))
            outputs.append(self.at(5, Silu, h) + softmax(h))
        return torch.stack(outputs)


MODELS = (Transformer, ResNet, Lstm)


def planted(build, fault, dtype=torch.float64, width=8, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = build(width).to(dtype)
        model.fault = fault
        return model, torch.randn(model.shape, dtype=dtype, requires_grad=True)


def check(model, x, **options):
    try:
        return gradconf.gradcheck(model, x, check_parameters=True, **options)
    except gradconf.CheckFailed as error:
        return error


def trial(build, rng, dtype):
    """Plant one fault, and say whether its line, no line or an innocent one was named."""
    fault = Fault(rng.choice(KINDS), rng.randrange(SITES), rng.choice([1.0, 0.5, 0.1]))
    model, x = planted(build, fault, dtype, seed=rng.randrange(2**30))
    model(x)  # which notes the guilty line
    error = check(model, x)
    if error is True or error.cause != "wrong_gradient":
        return f"verdict {getattr(error, 'cause', 'pass')}", fault
    places = re.findall(r" at (\S+):(\d+)", error.culprit or "")
    lines = [linecache.getline(file, int(line)).rstrip() for file, line in places]
    if not lines:
        return "none", fault
    is_right = all(line.endswith(f"# fault: {model.guilty}") for line in lines)
    return "right" if is_right else "innocent", fault
