"""The checks for training, on torch's own operators and modules. `SAMPLES=1` limits each.

`CHECKS=shapes,autocast` chooses checks, and `DTYPE=float32` another dtype than float64.
"""

import os
import random
import time
import warnings
from collections import defaultdict
from functools import partial
from statistics import geometric_mean

import torch

import gradconf
from gradconf.function.tree import tensors_in
from tests.benchmarks.timing import race, report
from tests.benchmarks.workloads import WORKLOADS
from tests.operators import (
    Sample,
    differentiable_ops,
    name_of,
    outcome,
    samples_of,
    torch_gradcheck,
)

STRICT = ("uninitialized", "interleaving", "linearity", "saved_tensors")
OTHERS = ("shapes", "special_values", "autocast")
CHOSEN = os.environ.get("CHECKS", ",".join(STRICT + OTHERS)).split(",")
LIMIT = int(os.environ.get("SAMPLES", 2))
DTYPE = getattr(torch, os.environ.get("DTYPE", "float64"))
# In torch 2.13 their backward ends the process when the batch is empty.
CRASH_WHEN_EMPTY = ("native_batch_norm", "nn.functional.pdist")
LARGEST = 10**6  # elements of a sample's inputs; it leaves out one of grid_sampler_3d


def training_operators():
    """The alarms of each check over op_db, on samples that pass the default checks."""
    _alarms((name_of(op), samples_of(op, DTYPE, LIMIT)) for op in differentiable_ops(DTYPE))


def training_modules():
    """The same over module_db, with each module in training mode and its parameters checked."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_modules import module_db
    found = ((each.name, _module_samples(each)) for each in module_db if DTYPE in each.dtypes)
    _alarms(found, check_parameters=True)


def training_cost():
    """What the four strict checks add to a strict call, in CPU time."""
    without = {f"check_{name}": False for name in STRICT}
    for size in (500, 50_000):
        shares = {}
        for name, build in WORKLOADS.items():
            func, inputs = build(size)
            sample = Sample(None, name, func, inputs)
            options = {"strict": True}
            if outcome(gradconf.gradcheck, sample, **options) != "pass":  # it has no forward mode
                options["check_forward_ad"] = False
            best = _best_times(func, inputs, options, options | without)
            shares[name] = best[0] / best[1]
        listed = ", ".join(f"{name} {share - 1:.0%}" for name, share in shares.items())
        print(f"{size} elements: {geometric_mean(shares.values()) - 1:.0%} on average; {listed}")


def many_tensors():
    """k inputs or k outputs of six elements each, against torch's fast mode."""

    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    for k in (25, 100, 400):
        for side, func, inputs in (
            ("inputs", lambda *xs: torch.stack(xs).sin().sum(0), [leaf(2, 3) for _ in range(k)]),
            ("outputs", lambda x: x.sin().unbind(), [leaf(k, 2, 3)]),
        ):
            ours = partial(gradconf.gradcheck, func, inputs)
            fast = partial(torch_gradcheck, func, inputs, fast_mode=True)
            default, strict, theirs = race(ours, partial(ours, strict=True), fast)
            report(f"{k} {side}", default, theirs, "fast mode")
            report(f"{k} {side}, strict", strict, theirs, "fast mode")


def _best_times(func, inputs, *variants):
    times = [[] for _ in variants]
    while len(times[0]) < 3 or sum(times[0]) < 0.3:
        for options, seen in zip(variants, times, strict=True):
            started = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                gradconf.gradcheck(func, inputs, **options)
            seen.append(time.process_time() - started)
    return [min(seen) for seen in times]


def _module_samples(info):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        found = info.module_inputs_func(info, "cpu", DTYPE, requires_grad=True, training=True)
    usable = [n for n, each in enumerate(found) if each.forward_input is not None]
    for n in sorted(random.Random(info.name).sample(usable, min(LIMIT, len(usable)))):
        built, given = found[n].constructor_input, found[n].forward_input
        with warnings.catch_warnings(action="ignore"):
            module = info.module_cls(*built.args, **built.kwargs).to(DTYPE).train()
        if tensors_in(given.args, ""):
            yield Sample(info, f"{info.name}[{n}]", module, given.args), {"kwargs": given.kwargs}


def _alarms(operators, **options):
    count, alarms = 0, defaultdict(lambda: defaultdict(list))
    for name, samples in operators:
        has_passed = False
        for each in samples:
            sample, own = (each, {}) if isinstance(each, Sample) else each
            if sum(t.numel() for t in tensors_in(sample.inputs, "").values()) > LARGEST:
                continue
            if outcome(gradconf.gradcheck, sample, **options, **own) == "pass":
                has_passed = True
                for check in CHOSEN:
                    if check == "shapes" and name in CRASH_WHEN_EMPTY:
                        alarms[check][name].append(f"{name}: crashes, so it is not run")
                    elif text := _alarm(sample, {f"check_{check}": True, **options, **own}):
                        alarms[check][name].append(f"{sample.label}: {text}")
        count += has_passed
    for check in CHOSEN:
        print(f"{check}: {len(alarms[check])} of {count} ({len(alarms[check]) / count:.2%})")
        for texts in alarms[check].values():
            print(f"  {texts[0]}", flush=True)


def _alarm(sample, options):
    try:
        with warnings.catch_warnings(action="ignore"):
            gradconf.gradcheck(sample.func, sample.inputs, **options)
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines()]
        return " | ".join(lines[:3] + [line for line in lines[3:] if line.startswith("This shows")])
    return None
