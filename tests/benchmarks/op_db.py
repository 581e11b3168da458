"""Torch's operator database, beside torch's full mode. `SAMPLES=3` limits each operator."""

import os
from collections import Counter
from functools import partial
from statistics import geometric_mean
from time import perf_counter

import torch

from gradconf import gradcheck
from tests.functions import scaled_gradient
from tests.operators import CHECKERS, differentiable_ops, name_of, outcome, samples_of

LIMIT = int(os.environ.get("SAMPLES", 0)) or None


def _timed(checker, sample):
    started = perf_counter()
    return outcome(checker, sample), perf_counter() - started


def operators():
    """Verdicts and times in first order, for every sample whose Jacobian torch can hold."""
    _compare(1, torch.float64)
    _compare(1, torch.complex128)


def operators_fast():
    """Times in float64 against fast mode, for the samples that pass both. The best of five."""
    ratios = []
    for op in differentiable_ops(torch.float64):
        for sample in samples_of(op, torch.float64, LIMIT):
            fast_mode = partial(CHECKERS[1][0], fast_mode=True)
            if outcome(gradcheck, sample) == outcome(fast_mode, sample) == "pass":
                turns = [
                    [_timed(each, sample)[1] for each in (gradcheck, fast_mode)] for _ in range(5)
                ]
                ours, theirs = map(min, zip(*turns, strict=True))
                ratios.append(ours / theirs)
    print(f"{len(ratios)} samples; geometric mean {geometric_mean(ratios):.2f}x the time")


def operators2():
    """The same in second order."""
    _compare(2, torch.float64)
    _compare(2, torch.complex128)


def _compare(order, dtype):
    theirs, ours = CHECKERS[order]
    times, different = [], Counter()
    for op in differentiable_ops(dtype, order):
        for sample in samples_of(op, dtype, LIMIT):
            if not sample.suits_full_mode(order):
                continue
            (mine, short), (expected, long) = _timed(ours, sample), _timed(theirs, sample)
            if mine == expected == "pass":
                times.append((short, long))
            elif "pass" in (mine, expected):
                different[f"{name_of(op)} (torch: {expected}, gradconf: {mine})"] += 1
    short, long = map(sum, zip(*times, strict=True))
    print(
        f"{dtype}: {len(times)} samples pass both; {short:.1f} s against {long:.1f} s, "
        f"{long / short:.1f}x; geometric mean {geometric_mean(b / a for a, b in times):.1f}x; "
        f"different: {dict(different)}",
        flush=True,
    )


def operators32():
    """The float32 samples that pass in float64, as they are and with a gradient 5% too large."""
    outcomes, nonzero, missed = Counter(), 0, []
    for op in differentiable_ops(torch.float32):
        twins = samples_of(op, torch.float32, LIMIT, widened=True)
        for single, double in zip(samples_of(op, torch.float32, LIMIT), twins, strict=True):
            if not single.suits_full_mode() or outcome(gradcheck, double) != "pass":
                continue
            outcomes[outcome(gradcheck, single)] += 1
            if single.inputs[0].layout == torch.strided and _has_gradient(double):
                nonzero += 1
                if outcome(gradcheck, _scaled(single, 1.05)) == "pass":
                    missed.append(single.label)
    print(f"{dict(outcomes)}; 5% too large passes on {len(missed)} of {nonzero}: {missed}")


def _scaled(sample, factor):
    return sample._replace(func=lambda *xs: sample.func(*(scaled_gradient(x, factor) for x in xs)))


def _has_gradient(sample):
    return outcome(gradcheck, sample, check_nonzero_grad=True, atol=1e-9) != "vacuous"
