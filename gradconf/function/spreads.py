"""Why two runs differ."""

import random
import sys

from torch import Tensor

from gradconf.function.attempts import attempt
from gradconf.function.subject import Subject
from gradconf.function.unwritten import ADVICE, Unwritten, find_unwritten


def cause_of_spread(subject: Subject, weights: Tensor | None = None) -> str:
    """Lines that name the cause, or nothing. Backward runs too if it has `weights`."""
    found = find_unwritten(subject, weights)
    if isinstance(found, Unwritten):
        return f"Cause: {found}.\n  {ADVICE}"
    drawn = attempt(_draws, subject, weights)
    return "" if isinstance(drawn, Exception) else drawn


def _draws(subject: Subject, weights: Tensor | None) -> str:
    tensors, streams = subject.binding.tensors, subject.binding.random
    before = _foreign_streams()
    results = subject.run(tensors)
    after_forward = streams.position()
    if weights is not None:
        subject.gradient_at(tensors, results, subject.outputs.split(weights.clone()))
    after = _foreign_streams()
    for name in before:
        if before[name] != after[name]:
            return (
                f"Cause: the function draws from {name}, which a checkpoint does not replay.\n"
                "  Draw from torch's generator, or pass the numbers in as an argument."
            )
    if streams.position() != after_forward:
        return (
            "Cause: backward draws new random numbers. If it recomputes forward, as a checkpoint\n"
            "  does, it must replay forward's draws: keep preserve_rng_state=True, and save and\n"
            "  restore the state of any torch.Generator of your own."
        )
    return ""


def _foreign_streams() -> dict[str, object]:
    """The states of the global generators that torch does not know."""
    states: dict[str, object] = {"Python's random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        _, key, *position = numpy_random.get_state()
        states["numpy.random"] = key.tobytes(), position
    return states
