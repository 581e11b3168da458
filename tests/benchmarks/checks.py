"""The cost and the sharpness of a check, beside torch."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import gradconf
from gradconf import gradcheck
from tests.benchmarks.faults import KINDS, plant
from tests.benchmarks.timing import race, report
from tests.benchmarks.workloads import WORKLOADS
from tests.functions import counting, leaf, scaled_gradient, sine, with_entries
from tests.operators import torch_gradcheck
from tests.random_functions import tally


def sizes():
    """sin as a custom Function, against both of torch's modes. Draws the README's chart."""
    curves = {"torch, full mode": {}, "gradconf": {}, "torch, fast mode": {}}
    for size in (1, 2, 3, 4, 8, 64, 512, 2000, 4096, 30_000, 200_000, 1_000_000):
        call = (sine, (leaf(size),))
        actions = {
            "gradconf": partial(gradcheck, *call),
            "torch, fast mode": partial(torch_gradcheck, *call, fast_mode=True),
        }
        if size <= 4096:
            actions["torch, full mode"] = partial(torch_gradcheck, *call)
        if size > 64:  # full mode would leave the others a single, cold turn
            times = [race(action)[0] for action in actions.values()]
        else:
            times = race(*actions.values())
        for name, time in zip(actions, times, strict=True):
            curves[name][size] = time
            if name != "gradconf":
                report(f"sin, {size:,} elements", times[0], time, name)
    _draw(curves)


def _draw(curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(
        curves.items(), ("#c0392b", "#1f6fb2", "#888888"), strict=True
    ):
        axes.loglog(list(curve), list(curve.values()), "o-", label=name, color=colour, markersize=4)
    axes.set(xlabel="elements", ylabel="seconds for one check")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[2] / "docs" / "time.png", dpi=120)


def large():
    """Everyday functions of 10,000 to 1,000,000 elements, against torch's fast mode."""
    ratios = []
    for name, build in WORKLOADS.items():
        for size in (10_000, 100_000, 1_000_000):
            func, inputs = build(size)
            ours = partial(gradcheck, func, inputs, max_jacobian_entries=0)
            # With no tolerance to miss, fast mode does the same work and never fails at a kink.
            theirs = partial(torch_gradcheck, func, inputs, fast_mode=True, atol=float("inf"))
            times = race(ours, theirs, budget=0.3)
            report(f"{name}, {size:,} elements", *times, "fast mode")
            ratios.append(times[0] / times[1])
    print(f"all decided; geometric mean {geometric_mean(ratios):.2f}x the time of fast mode")


def memory():
    """The peak of a whole process that checks a million elements."""
    for name in WORKLOADS:
        code = f"from {__name__} import _peak; _peak({name!r})"
        subprocess.run([sys.executable, "-c", code], check=True)


def _peak(name):
    gradcheck(*WORKLOADS[name](1_000_000))
    status = Path("/proc/self/status").read_text()
    print(f"{name:<16}{int(status.partition('VmHWM:')[2].split()[0]) // 1024} MiB")


def solver():
    """Evaluations of an iterative solver."""

    def fixed_point(x):
        y = torch.zeros_like(x)
        for _ in range(60):
            y = (x + y.roll(1) / 2).tanh()
        return y

    for size in (10, 20, 50):
        calls = []
        for checker in (gradcheck, torch_gradcheck):
            checker(counted := counting(fixed_point), leaf(size))
            calls.append(counted.calls)
        print(f"{size} elements: {calls[0]} evaluations, full mode {calls[1]}")


def strict():
    """Every strict check, against full mode with forward AD and batching alone."""
    call = (sine, leaf(25, 40))
    ours = partial(gradcheck, *call, strict=True)
    theirs = partial(torch_gradcheck, *call, check_forward_ad=True, check_batched_grad=True)
    report("strict, 1,000 elements", race(ours)[0], race(theirs, budget=2)[0], "full mode")


def faults():
    """1,000 planted faults of 10 to 1,000,000 elements; half of them under fast_mode."""
    generator, located = random.Random(0), 0
    for number in range(1000):
        size = 10**6 if number < 12 else round(10 ** (1 + 5 * generator.random() ** 3))
        fault = plant(KINDS[number % 6], size, generator)
        try:
            gradcheck(fault.func, fault.inputs, fast_mode=number % 12 >= 6, **fault.options)
        except gradconf.CheckFailed as error:
            located += fault.is_named_by(error)
    print(f"{located} of 1000 caught and located")


def differential():
    """5,000 random compositions, each right and with a planted fault, beside torch's full mode."""
    counts, misjudged = tally(range(10_000, 15_000))
    print(*(f"{count:>6} {fact}" for fact, count in sorted(counts.items())), misjudged, sep="\n")


def float32():
    """The smallest error that float32 detects in sin, on a scale of halvings."""
    for size in (10, 1000, 100_000):
        x = leaf(size, dtype=torch.float32)
        top = int(x.detach().cos().argmax())
        kinds = {
            "the whole gradient": lambda e: lambda t: scaled_gradient(t, 1 + e).sin(),
            "one entry": lambda e, top=top: with_entries(torch.sin, {(top, top): e}),
        }
        for kind, faulty in kinds.items():
            error = 0.32
            while not gradcheck(faulty(error / 2), x, raise_exception=False, fast_mode=size > 1000):
                error /= 2
            print(f"{size:,} elements, {kind}: {error:.3%}")
