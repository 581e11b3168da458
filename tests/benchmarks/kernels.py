"""Half precision and references. `SEEDS=5` limits the kernels, and `SAMPLES=3` each operator."""

import os
import re
import subprocess
import sys
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path
from timeit import repeat

import torch

from gradconf import gradcheck
from tests import kernels as written
from tests.benchmarks import unseen_kernels
from tests.benchmarks.op_db import LIMIT, _scaled
from tests.operators import Sample, differentiable_ops, outcome, samples_of, torch_gradcheck

HALVES = (torch.bfloat16, torch.float16)
SEEDS = int(os.environ.get("SEEDS", 20))


def kernels():
    """Right and wrong kernels with a reference, beside the rules of two kernel libraries."""
    for corpus in (written, unseen_kernels):
        print(corpus.__name__)
        _judge(
            trial
            for dtype in HALVES
            for seed in range(SEEDS)
            for trial in corpus.trials(dtype, 1000 + seed, large=seed % 10 == 9)
        )


def _judge(trials):
    totals, errors = Counter(), {}
    for name, fault, kernel, reference, inputs in trials:
        totals[fault is None] += 1
        ours = outcome(gradcheck, Sample(None, name, kernel, inputs), reference=reference)
        passes = {"gradconf": ours == "pass", **_other_rules(kernel, reference, inputs)}
        for rule, passed in passes.items():
            wrong = errors.setdefault(rule, Counter())
            if passed != (fault is None):
                wrong[name, fault] += 1
    for rule, wrong in errors.items():
        alarms = sum(count for (_, fault), count in wrong.items() if fault is None)
        print(
            f"{rule}: {alarms} false alarms of {totals[True]}, "
            f"{wrong.total() - alarms} faults missed of {totals[False]}: {dict(wrong)}"
        )


def _other_rules(kernel, reference, inputs):
    """An error under 0.5% in root mean square, and one of at most twice the eager version's."""
    output = kernel(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(2**20)).to(
        output.dtype
    )
    found, eager = _run(kernel, inputs, grad), _run(reference, inputs, grad)
    true = _run(reference, _widened(inputs), grad.double())
    every = list(zip(found, eager, true, strict=True))
    return {
        "flash-linear-attention": all((k - r).norm() < 0.005 * r.norm() for k, _, r in every),
        "flash-attention": all((k - r).abs().max() <= 2 * (e - r).abs().max() for k, e, r in every),
    }


def _widened(inputs):
    return [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]


def _run(func, inputs, grad):
    output = func(*inputs)
    return [
        output.detach(),
        *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], grad),
    ]


def operators16():
    """Torch's operators in half precision, as they are and with a gradient 10% too large."""
    for dtype in HALVES:
        outcomes, alarms, nonzero, missed = Counter(), {}, 0, []
        for op in differentiable_ops(dtype):
            known = _fails_in_float64(op)
            for sample in samples_of(op, dtype, LIMIT):
                if not sample.suits_full_mode():
                    continue
                outcomes[found := outcome(gradcheck, sample)] += 1
                if found != "pass" and known():
                    outcomes["(of these, of an operator that fails in float64 too)"] += 1
                elif found != "pass":
                    alarms.setdefault(found, []).append(sample.label)
                elif sample.inputs[0].layout == torch.strided and _has_gradient(sample):
                    nonzero += 1
                    if outcome(gradcheck, _scaled(sample, 1.1)) == "pass":
                        missed.append(sample.label)
        print(f"{dtype}: {dict(outcomes)}: {alarms}")
        print(f"10% too large passes on {len(missed)} of {nonzero}: {missed}", flush=True)


def _fails_in_float64(op):
    return cache(
        lambda: any(
            outcome(gradcheck, each) != "pass"
            for each in samples_of(op, torch.float64, LIMIT)
            if each.suits_full_mode()
        )
    )


def _has_gradient(sample):
    return outcome(gradcheck, sample, check_nonzero_grad=True) != "vacuous"


def kernel_cost():
    """10 million elements in bfloat16, beside one pass of the kernel and a float64 reference."""
    for name in ("layer_norm", "swiglu", "distillation", "added_norm", "geglu"):
        ours, plain = (_measured(name, checked) for checked in (True, False))
        print(
            f"{name}: {ours[0]:.2f} s against {plain[0]:.2f} s, {ours[0] / plain[0]:.1f}x; "
            f"{ours[1]:.0f} MB against {plain[1]:.0f} MB, {ours[1] / plain[1]:.1f}x"
        )


def _measured(name, checked):
    """In a process of its own, whose peak memory is that of this work alone. The best of 5."""
    code = f"from {__name__} import _cost; _cost({name!r}, {checked})"
    runs = [subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(5)]
    return min([float(each) for each in printed] for printed in runs)


def _cost(name, checked):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (kernel, reference), whole, row = _right(name, torch.bfloat16)[:2], (2500, 4000), (4000,)
    shapes = {
        "layer_norm": [whole, row, row],
        "swiglu": [(1250, 4000)] * 2,
        "distillation": [whole] * 2,
        "added_norm": [(2, 625, 4000), (2, 625, 4000), row],
        "geglu": [(1250, 4000)] * 2,
    }
    inputs = [
        torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes[name]
    ]
    inputs[1].requires_grad_(name != "distillation")
    grad = torch.randn(() if name == "distillation" else inputs[0].shape, dtype=torch.bfloat16)
    few = [torch.ones(3, requires_grad=True)]  # for the imports that either side makes at first
    gradcheck(torch.sin, few, reference=torch.sin), _run(torch.sin, few, torch.ones(3))
    before, started = _peak(), time.process_time()
    if checked:
        gradcheck(kernel, inputs, reference=reference)
    else:
        _ = _run(kernel, inputs, grad), _run(reference, _widened(inputs), grad.double())
    print(time.process_time() - started, _peak() - before)


def _right(name, dtype):
    trials = (each for corpus in (written, unseen_kernels) for each in corpus.trials(dtype, 0))
    return next(each[2:] for each in trials if (each.name, each.fault) == (name, None))


def small_kernels():
    """Milliseconds for a small check, beside torch's fast mode in float64."""
    for name in ("swiglu", "layer_norm", "attention", "rotary"):
        double, reference, wide = _right(name, torch.float64)
        half, _, narrow = _right(name, torch.bfloat16)
        checks = {
            "torch": partial(torch_gradcheck, double, wide, fast_mode=True),
            "float64": partial(gradcheck, double, wide, reference=reference),
            "bfloat16": partial(gradcheck, half, narrow, reference=reference),
            "no reference": partial(gradcheck, half, narrow),
        }
        times = {k: min(repeat(check, number=1, repeat=15)) for k, check in checks.items()}
        print(f"{name}:", ", ".join(f"{k} {1e3 * each:.1f}" for k, each in times.items()))


def _peak():
    """From Linux, since `getrusage` starts at the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
