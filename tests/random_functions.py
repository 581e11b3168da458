"""Random compositions, each with a faulty twin, and what the checkers say of them."""

import random
import warnings
from collections import Counter
from math import isfinite
from typing import NamedTuple

import torch
from torch.nn import functional

import gradconf
from gradconf.function.draws import Draws
from gradconf.function.space import Space
from tests.functions import leaf, scaled_gradient
from tests.operators import CHECKERS


def _matrix(rows, like):
    wide = torch.promote_types(like.dtype, torch.float64)
    values = leaf(like.shape[-1], rows, seed=rows, dtype=wide).detach().to(like.dtype)
    return values / like.shape[-1] ** 0.5


def _in(dtype, func):
    return lambda h: func(h.to(dtype)).to(h.dtype)


def _rounded_unseen(func):
    """As compiled code may: its values are those of float32, but torch sees no cast."""

    def rounded(h):
        narrow = torch.from_numpy(h.detach().numpy().astype("float32"))
        exact = func(h)
        return exact + (func(narrow) - exact).detach()

    return rounded


def _with_implicit_gradient(h, root):
    """`root` solves y**3 + y = h. Two Newton steps give it both derivatives and keep its value."""
    y = root
    for _ in range(2):
        y = y - (y**3 + y - h) / (3 * y * y + 1)
    return root + (y - y.detach())


def _bisection(steps):
    def solve(h):
        low, high = torch.full_like(h, -4).detach(), torch.full_like(h, 4).detach()
        for _ in range(steps):
            middle = (low + high) / 2
            is_above = middle**3 + middle < 20 * (h / 20).tanh()
            low, high = torch.where(is_above, middle, low), torch.where(is_above, high, middle)
        return _with_implicit_gradient(20 * (h / 20).tanh(), (low + high) / 2)

    return solve


def _fixed_point(h):
    y = torch.zeros_like(h)
    while True:
        y, before = (h + y.roll(1, -1) / 3).tanh(), y
        if not (y - before).abs().max() > 100 * torch.finfo(h.dtype).eps ** 0.9:
            return y


SMOOTH = {
    "sin": torch.sin,
    "cubic": lambda h: h + h**3 / 8,
    "linear": lambda h: h @ _matrix(h.shape[-1] + 1, h),
    "narrow": lambda h: h @ _matrix(3, h),
    "cumsum": lambda h: h.cumsum(-1) / 2,
    "product": lambda h: h * h.roll(1, -1) / 2,
    "normalize": lambda h: h / (h.abs().square().sum(-1, keepdim=True) + 1).sqrt(),
    "conjugate": lambda h: h + h.conj() ** 2 / 4,
}
REAL = {
    "tanh": torch.tanh,
    "softmax": lambda h: h.softmax(-1),
    "log_softmax": lambda h: h.log_softmax(-1),
    "layer_norm": lambda h: functional.layer_norm(h, h.shape[-1:]),
    "log": lambda h: (h * h + 0.01).log(),
    "relu": lambda h: functional.leaky_relu(h, 0.1),
    "sort": lambda h: h.sort().values,
    "clamp": lambda h: h + h.clamp(-0.3, 0.8),
    "floor": lambda h: h * (h + 0.37).floor(),
    "fixed point": _fixed_point,
}
ROUNDED = {
    "float32 gate": lambda h: h * _in(torch.float32, torch.sigmoid)(h),
    "float32 softmax": _in(torch.float32, lambda h: h.softmax(-1)),
    "hidden float32": _rounded_unseen(lambda h: h.softmax(-1) + h.sin()),
    "float16 gate": lambda h: h * _in(torch.float16, torch.sigmoid)(h),
    "bisection 24": _bisection(24),
    "bisection 36": _bisection(36),
}
ENDS = {
    "all": lambda h: h,
    "two": lambda h: (h, h.sum(-1).sin()),
    "sum": lambda h: (h * h.conj()).real.sum(),
    "mean": lambda h: (h * h.conj()).real.mean(),
    "cross_entropy": lambda h: functional.cross_entropy(h.real, torch.arange(len(h)) % h.shape[1]),
}
PLACES = {
    "everywhere": lambda mask: mask.fill_(1),
    "last column": lambda mask: mask[:, -1].fill_(1),
    "first row": lambda mask: mask[0].fill_(1),
    "one element": lambda mask: mask[len(mask) // 2, -1].fill_(1),
}
_SCALES = (1e-9, 1e-6, 1e-3, 1, 1, 1, 1e3, 1e6, 1e9)
_ERRORS = (-2, -1, -1, 1, 0.3, 0.05, -0.05, 0.01, 0.003)


class Case(NamedTuple):
    seed: int
    dtype: torch.dtype
    order: int
    options: dict
    shape: tuple
    stages: list
    end: str
    scale: float
    fault: tuple  # the stage before which it is planted, its place, and its relative error

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed)
        dtype = pick.choice([torch.float64] * 3 + [torch.float32] * 2 + [torch.complex128])
        names = [*SMOOTH, *({} if dtype.is_complex else REAL)]
        stages = pick.choices(names, k=pick.randint(1, 3))
        if dtype == torch.float64 and pick.random() < 0.3:
            stages.insert(pick.randint(0, len(stages)), pick.choice(list(ROUNDED)))
        order = pick.choice([1, 1, 1, 2])
        options = pick.choice([{}, {}, {"fast_mode": True}, {"check_backward_ad": False}])
        shape = (pick.randint(1, 4), pick.randint(3, 12))
        fault = (pick.randrange(len(stages)), pick.choice(list(PLACES)), pick.choice(_ERRORS))
        end, scale = pick.choice(list(ENDS)), pick.choice(_SCALES)
        return cls(seed, dtype, order, options, shape, stages, end, scale, fault)

    def inputs(self):
        return (leaf(*self.shape, seed=self.seed, dtype=self.dtype),)

    def func(self, *, faulty):
        def composed(h):
            for number, name in enumerate(self.stages):
                if faulty and number == self.fault[0]:
                    mask = torch.zeros(h.shape, dtype=h.real.dtype)
                    PLACES[self.fault[1]](mask)
                    h = scaled_gradient(h, 1 + self.fault[2] * mask)
                h = (SMOOTH | REAL | ROUNDED)[name](h)
            result = ENDS[self.end](h)
            return tuple(self.scale * each for each in (result if self.end == "two" else [result]))

        return composed

    def verdict(self, *, faulty):
        with warnings.catch_warnings(action="ignore"):
            try:
                CHECKERS[self.order][1](self.func(faulty=faulty), self.inputs(), **self.options)
            except gradconf.CheckFailed as error:
                # An overflow inside a float16 term can spoil the gradient of a right formula.
                is_nan = isinstance(error.analytical, float) and not isfinite(error.analytical)
                return "not finite" if is_nan else error.cause
        return "pass"

    def jacobians(self):
        """Autograd's for the right function and for its twin, of what this order checks."""
        (x,) = self.inputs()
        x = x.detach().to(torch.complex128 if x.is_complex() else torch.float64)
        flat = torch.view_as_real(x) if x.is_complex() else x

        def of(faulty):
            def real(flat):
                results = self.func(faulty=faulty)(
                    torch.view_as_complex(flat) if x.is_complex() else flat
                )
                results = [
                    torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results
                ]
                return torch.cat([each.reshape(-1) for each in results])

            return torch.autograd.functional.jacobian(real, flat).flatten(1)

        return of(False), of(True)


def judge(case):
    """The verdict on the right function, and what is wrong with the two verdicts."""
    right, wrong = case.verdict(faulty=False), case.verdict(faulty=True)
    facts = {f"right: {right}"}
    if right in ("wrong_gradient", "mutation"):
        facts.add("RIGHT ACCUSED")
    if case.order == 2:
        return facts | _judge_second_order(case, right, wrong)
    true, given = case.jacobians()
    error = (given - true).abs()
    is_gross = (
        abs(case.fault[2]) >= 0.05 and error.max() >= 0.025 * true.abs().max() > 1e-6 * case.scale
    )
    if case.dtype == torch.float32:
        if is_gross:
            facts |= {"float32 faults", *["FLOAT32 FAULT PASSED"] * (wrong == "pass")}
        return facts
    if is_gross:
        facts |= {"gross faults", *["GROSS FAULT PASSED"] * (wrong == "pass")}
    if (error > 2 * (1e-5 + 1e-3 * true.abs())).any():
        facts.add("faults beyond twice the tolerance")
        # A complex entry's tolerance follows its modulus, which may be far more than one half's.
        is_excused = case.dtype.is_complex and wrong == "pass" and _torch_passes(case, faulty=True)
        if wrong == "pass" and not is_excused and _torch_passes(case, faulty=False):
            facts.add("FAULT PASSED")
    if right != "pass" and _torch_passes(case, faulty=False):
        facts.add("right, passed by torch only")
    return facts


def _judge_second_order(case, right, wrong):
    if case.dtype == torch.float32 or wrong != "pass":
        return set()
    loose = {"atol": 2e-5, "rtol": 2e-3}
    caught = _torch_passes(case, faulty=False) and not _torch_passes(case, faulty=True, **loose)
    return {"FAULT PASSED"} if caught else set()


def _torch_passes(case, *, faulty, **options):
    func, inputs = case.func(faulty=faulty), case.inputs()
    if case.order == 2:  # the size of a second derivative depends on them, so use gradconf's
        results = func(*inputs)
        space = Space([""] * len(results), results, torch.device("cpu"))
        drawn = Draws(space.device, stream=1).tensors(space)
        options["grad_outputs"] = [each.detach().requires_grad_() for each in drawn]
    return CHECKERS[case.order][0](func, inputs, raise_exception=False, **options)


def tally(seeds):
    """How often each fact turned up, and the seeds of misjudgements, which are in capitals."""
    counts, misjudged = Counter(), []
    for seed in seeds:
        facts = judge(Case.draw(seed))
        counts.update(facts)
        misjudged += [(seed, fact) for fact in facts if fact.isupper()]
    return counts, misjudged
