"""Faults planted in real models, and what finding them and watching for them costs."""

import contextlib
import random
import time
from collections import Counter

import torch

import gradconf
from tests.culprit import models


def culprit_accuracy(seeds=range(100)):
    """Faults at random places in a transformer block, a ResNet block and an LSTM."""
    outcomes = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        build, dtype = models.MODELS[seed % 3], rng.choice([torch.float64, torch.float32])
        outcome, planted = models.trial(build, rng, dtype)
        outcomes[outcome] += 1
        if outcome != "right":
            print(f"  seed {seed}, {build.__name__}, {dtype}, {planted}: {outcome}")
    print(dict(outcomes))


def culprit_time():
    """A failure at a million parameters, with and without its culprit, in CPU seconds."""
    for build, width in zip(models.MODELS, (288, 236, 354), strict=True):
        for kind in ("function", "detach", "weight"):
            fault = None if kind == "weight" else models.Fault(kind, 1)
            model, x = models.planted(build, fault, width=width)
            if fault is None:  # only a parameter's gradient is wrong
                next(model.parameters()).register_hook(lambda g: None if g is None else 2 * g)
            times = []
            for raises in (False, True, False, True):  # the first two warm up
                started = time.process_time()
                result = models.check(model, x, raise_exception=raises)
                times.append(time.process_time() - started)
            size = sum(each.numel() for each in model.parameters())
            print(
                f"{build.__name__:<12}{size:>10,} {kind:<9} verdict {times[2]:.2f} s, "
                f"with the culprit {times[3]:.2f} s: {result.check}, {result.culprit}"
            )


def watch_overhead(steps=30, rounds=9):
    """Training steps with and without a watch, its copies included and its checks left out."""
    for build in models.MODELS:
        for width in (8, 128):
            model, x = models.planted(build, None, torch.float32, width)

            def train(model=model, x=x):
                started = time.process_time()
                for _ in range(steps):
                    model(x).square().sum().backward()
                return time.process_time() - started

            plain, watched = [], []
            for _ in range(rounds):
                plain.append(train())
                with contextlib.suppress(InterruptedError), gradconf.watch():
                    watched.append(train())
                    raise InterruptedError  # so that no check runs
            print(
                f"{build.__name__:<12} width {width:<4}{min(plain) / steps * 1e3:6.2f} ms a step, "
                f"{min(watched) / min(plain) - 1:+.1%} when watched"
            )
