"""Timing and reporting, shared by the benchmarks."""

import subprocess
import time


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def race(*actions, budget=0.5):
    """Each action's best time. They take turns, so that a busy machine slows all alike."""
    times = [[seconds(action)] for action in actions]
    while sum(map(sum, times)) < budget * len(actions):
        for action, seen in zip(actions, times, strict=True):
            seen.append(seconds(action))
    return [min(seen) for seen in times]


def command(*arguments, **options):
    return lambda: subprocess.run(arguments, capture_output=True, check=False, **options)


def report(label, ours, theirs, peer):
    ratio = f"{theirs / ours:.2f}x faster" if ours < theirs else f"{ours / theirs:.2f}x the time"
    print(f"{label:<44}{ours * 1e3:>11.3f} ms  {peer} {theirs * 1e3:.3f} ms  {ratio}", flush=True)
