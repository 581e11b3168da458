"""The cost and the sharpness of a check, beside torch."""

import random
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import torch

import gradconf
from gradconf import gradcheck
from tests.benchmarks.faults import KINDS, plant
from tests.benchmarks.timing import race, report
from tests.benchmarks.workloads import KINKED, WORKLOADS
from tests.functions import counting, custom, leaf, scaled_gradient, sine, with_entries
from tests.operators import CHECKERS, torch_gradcheck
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
        for name, best in zip(actions, times, strict=True):
            curves[name][size] = best
            if name != "gradconf":
                report(f"sin, {size:,} elements", times[0], best, name)
    _draw(curves, {name: _against_fast_mode(name) for name in WORKLOADS})


def _draw(curves, ratios):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = ("#c0392b", "#1f6fb2", "#888888")
    for (name, curve), colour in zip(curves.items(), colours, strict=True):
        left.loglog(list(curve), list(curve.values()), "o-", label=name, color=colour, markersize=4)
    left.set(xlabel="elements of sin", ylabel="seconds for one check")
    left.legend(frameon=False)
    for names, label, colour in (
        ([name for name in ratios if name not in KINKED], "smooth", "#1f6fb2"),
        (KINKED, "with kinks", "#e08a1e"),
    ):
        means = [geometric_mean(ratios[name]) for name in names]
        right.barh([name.replace("_", " ") for name in names], means, label=label, color=colour)
    right.axvline(1, color="#888888")
    right.invert_yaxis()
    right.set(xlabel="time over fast mode's, 10,000 to a million elements")
    right.legend(frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[2] / "docs" / "time.png", dpi=110)


def large():
    """Everyday functions of 10,000 to 1,000,000 elements, against torch's fast mode."""
    for kind, is_kinked in (("smooth", False), ("with kinks", True)):
        names = [name for name in WORKLOADS if (name in KINKED) == is_kinked]
        ratios = [ratio for name in names for ratio in _against_fast_mode(name)]
        print(f"{kind}: geometric mean {geometric_mean(ratios):.2f}x, at worst {max(ratios):.2f}x")


@cache
def _against_fast_mode(name):
    ratios = []
    for size in (10_000, 100_000, 1_000_000):
        func, inputs = WORKLOADS[name](size)
        ours = partial(gradcheck, func, inputs, max_jacobian_entries=0)
        # With no tolerance to miss, fast mode does the same work and never fails at a kink.
        theirs = partial(torch_gradcheck, func, inputs, fast_mode=True, atol=float("inf"))
        times = race(ours, theirs, budget=0.3 if size < 10**6 else 1.5)
        report(f"{name}, {size:,} elements", *times, "fast mode")
        ratios.append(times[0] / times[1])
    return ratios


def failure():
    """A pass and a failure at 10 million elements, each in a process of its own."""
    for factor in (1, 2):
        code = f"from {__name__} import _with_one_entry; _with_one_entry({factor})"
        subprocess.run([sys.executable, "-c", code], check=True)


def _with_one_entry(factor):
    def backward(x, grad):
        gradient = grad * x.cos()
        gradient[len(x) // 3] *= factor
        return gradient

    torch.set_num_threads(1)
    x, started, outcome = leaf(10**7), time.perf_counter(), "passes"
    try:
        gradcheck(custom(torch.sin, backward), x)
    except gradconf.CheckFailed as error:
        outcome = f"fails at {error.input_index}"
    print(f"{outcome}: {time.perf_counter() - started:.1f} s, {_peak_mib()} MiB")


def spectrum():
    """The second order of `stft(x).abs()` on 800 samples, against full mode."""

    def magnitudes(x):
        window = torch.hann_window(128, dtype=x.dtype)
        return torch.stft(x, 128, window=window, return_complex=True).abs()

    for seed in range(3):
        actions = (partial(each, magnitudes, (leaf(800, seed=seed),)) for each in CHECKERS[2])
        theirs, ours = (race(partial(each, raise_exception=False))[0] for each in actions)
        report(f"seed {seed}", ours, theirs, "full mode")


def memory():
    """The peak of a whole process that checks a million elements."""
    for name in WORKLOADS:
        code = f"from {__name__} import _peak; _peak({name!r})"
        subprocess.run([sys.executable, "-c", code], check=True)


def _peak(name):
    gradcheck(*WORKLOADS[name](1_000_000))
    print(f"{name:<16}{_peak_mib()} MiB")


def _peak_mib():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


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
    counts, misjudged = tally(range(200_000, 205_000))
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
