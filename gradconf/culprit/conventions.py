"""Stock operators whose gradient is, on purpose, not the derivative of their output.

Each has a stand-in with the same value and the same gradient at the user's inputs, whose output
moves as that gradient says. With the stand-ins, only a fault of something else can fail a check.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions.dirichlet import _Dirichlet
from torch.nn import functional

from gradconf.function import tree

Hold = Callable[[Callable[[], Any]], Any]  # gives what its argument gave at the user's inputs
Arguments = tuple[Any, ...]
StandIn = Callable[[Hold, Callable[..., Any], Arguments, dict[str, Any]], Any]

_NEARLY_NORMALISED = 0.05  # of a logarithm: a few roundings of bfloat16, where softmax gives over 1


class Demand(NamedTuple):
    """What an operator asks of its first tensor. A function that computes another has a bug."""

    is_met: Callable[[Tensor], bool]
    complaint: str


class Convention(NamedTuple):
    name: str
    stand_in: StandIn
    what: str
    remedy: str
    is_staircase: bool = False  # fine steps look like noise
    demand: Demand | None = None


def _symmetric(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    kwargs = dict(kwargs)
    matrix = args[0] if args else kwargs.pop("input" if "input" in kwargs else "A")
    start = hold(lambda: matrix.detach().clone())
    moved = matrix - start
    return func(start + (moved + moved.mH) / 2, *args[1:], **kwargs)


def _hermitian(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """It too reads one triangle, but its gradient need not be symmetric."""
    if kwargs.get("hermitian") or any(each is True for each in args):
        return (_triangular if args else _symmetric)(hold, func, args, kwargs)
    return func(*args, **kwargs)


def _triangular(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Its backward is differentiable, so the gradient of a gradient is how the output moves."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    starts = hold(lambda: [each.detach().clone() for each in tensors])
    rest = args[len(tensors) :]
    moves = tuple(each - start for each, start in zip(tensors, starts, strict=True))
    value, change = torch.autograd.functional.jvp(
        lambda *given: func(*given, *rest, **kwargs), tuple(starts), moves, create_graph=True
    )
    return value.detach() + change


def _rows(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """A row of the table moves by the share of the true gradient that it gets."""
    position = 0 if func is torch.embedding else 1
    weight = args[position]

    def with_weight(new: Tensor, **changes: Any) -> Any:
        return func(*args[:position], new, *args[position + 1 :], **kwargs | changes)

    def shares() -> Any:
        table = weight.detach().clone().requires_grad_()
        (given,) = torch.autograd.grad(with_weight(table).sum(), table)
        uses = torch.bincount(args[1 - position].reshape(-1), minlength=len(weight))
        return given.to_dense()[:, :1] / uses.clamp(min=1).to(weight.dtype)[:, None]

    start, share = hold(lambda: (weight.detach().clone(), shares()))
    return with_weight(start) + (share * (weight - start))[args[1 - position]]


def _separable(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """For an operator in which each element of an input reaches one element of the output."""
    given = list(tree.tensors_in((args, kwargs), "").values())

    def at_start() -> tuple[list[Tensor], list[Tensor | None]]:
        leaves = [each.detach().clone().requires_grad_(each.requires_grad) for each in given]
        with torch.random.fork_rng(
            devices=[e.device for e in given[:1] if e.device.type == "cuda"]
        ):
            positional, named = tree.replace((args, kwargs), iter(leaves))
            total = func(*positional, **named).sum()
        wanted = [each for each in leaves if each.requires_grad]
        slopes = iter(torch.autograd.grad(total, wanted, allow_unused=True))
        return [each.detach() for each in leaves], [
            next(slopes) if each.requires_grad else None for each in leaves
        ]

    starts, slopes = hold(at_start)
    positional, named = tree.replace((args, kwargs), iter(starts))
    result = func(*positional, **named)  # again, so that it takes the same random numbers
    for tensor, start, slope in zip(given, starts, slopes, strict=True):
        if slope is not None:
            result = result + _summed_to(slope * (tensor - start), result)
    return result


def _summed_to(change: Tensor, result: Tensor) -> Tensor:
    if change.shape == result.shape:
        return change
    if not result.dim():
        return change.sum()
    if change.dim() == 3 and result.dim() == 1:  # a loss for each sequence of a batch
        return change.sum((0, 2))
    raise NotImplementedError("an element of this input reaches several of the output")


def _simplex(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    start = hold(lambda: args[0].detach().clone())
    sample = func(start)
    total = start.sum(-1, True).expand_as(start)
    change = torch._dirichlet_grad(sample, start, total) * (args[0] - start)
    return sample + change - sample * change.sum(-1, True)


def _one_hot(hold: Hold, func: Any, args: Arguments, kwargs: dict[str, Any]) -> Any:
    soft = func(*args, **kwargs | {"hard": False})
    if not kwargs.get("hard"):
        return soft
    dim = kwargs.get("dim", -1)
    hard = torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1)
    return soft + hold(lambda: (hard - soft).detach())


_SYMMETRIC = (
    "It reads one triangle of a symmetric matrix, and spreads the gradient over both.",
    "Make the matrix symmetric inside the function, as in (a + a.mH) / 2.",
)
_TRIANGULAR = (
    "It reads one triangle of its factor, but gives the other triangle a gradient too.",
    "Pass factor.tril(), or factor.triu() if it is upper, inside the function.",
)
_ROWS = (
    "The row at padding_idx gets no gradient, and scale_grad_by_freq divides the others'.",
    "Check with indices that avoid the padding row, and without scale_grad_by_freq.",
)
_NORMALISED = (
    "Its gradient holds only for log-probabilities that stay normalised.",
    "Apply log_softmax inside the function.",
)
_SAMPLER = (
    "Its gradient is that of the distribution, and not that of one draw with a fixed seed.",
    "Draw the sample outside the function, and check what is done with it.",
)
_STRAIGHT_THROUGH = (
    "It is a staircase with a straight-through gradient.",
    "Check the function with this step turned off.",
)


def _is_normalised(logarithms: Tensor) -> bool:
    return bool((logarithms.double().logsumexp(-1).abs().nan_to_num(0) < _NEARLY_NORMALISED).all())


_LOG_PROBABILITIES = Demand(
    _is_normalised,
    "What it gets are no log-probabilities. Use log_softmax before it, and no softmax.",
)


def _table() -> dict[Any, Convention]:
    linalg = torch.linalg
    deprecated = [each.cholesky for each in (torch, Tensor) if hasattr(each, "cholesky")]
    table: dict[Any, Convention] = {}
    kinds: list[tuple[StandIn, tuple[str, str], dict[str, tuple[Any, ...]]]] = [
        (
            _symmetric,
            _SYMMETRIC,
            {
                "cholesky": (linalg.cholesky, linalg.cholesky_ex, *deprecated),
                "eigh": (linalg.eigh,),
                "eigvalsh": (linalg.eigvalsh,),
            },
        ),
        (_hermitian, _SYMMETRIC, {"pinv": (linalg.pinv,)}),
        (
            _triangular,
            _TRIANGULAR,
            {
                "cholesky_solve": (torch.cholesky_solve, Tensor.cholesky_solve),
                "cholesky_inverse": (torch.cholesky_inverse, Tensor.cholesky_inverse),
            },
        ),
        (_rows, _ROWS, {"embedding": (functional.embedding, torch.embedding)}),
        (_separable, _SAMPLER, {"Gamma.rsample": (torch._standard_gamma,)}),
        (_simplex, _SAMPLER, {"Beta.rsample or Dirichlet.rsample": (_Dirichlet,)}),
        (_one_hot, _STRAIGHT_THROUGH, {"gumbel_softmax": (functional.gumbel_softmax,)}),
    ]
    for stand_in, texts, operators in kinds:
        for name, spellings in operators.items():
            table |= dict.fromkeys(spellings, Convention(name, stand_in, *texts))
    ctc = Convention("ctc_loss", _separable, *_NORMALISED, demand=_LOG_PROBABILITIES)
    table |= dict.fromkeys((functional.ctc_loss, torch.ctc_loss), ctc)
    for name in (
        "fake_quantize_per_tensor_affine",
        "fake_quantize_per_channel_affine",
        "fused_moving_avg_obs_fake_quant",
        "_fake_quantize_learnable_per_tensor_affine",
        "_fake_quantize_learnable_per_channel_affine",
    ):
        table[getattr(torch, name)] = Convention(name, _separable, *_STRAIGHT_THROUGH, True)
    return table


CONVENTIONS = _table()
