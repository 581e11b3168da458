"""How much a failure matters."""

from enum import IntEnum


class Severity(IntEnum):
    BUG = 0  # a wrong number is proven
    HAZARD = 1  # it can crash a program, or make it unrepeatable
    DOUBT = 2  # nothing was decided, or the gradient is a convention
    MISSING = 3  # a feature is not supported


def severity_of(check: str, cause: str) -> Severity:
    if cause in ("wrong_gradient", "wrong_output", "mutation"):
        return Severity.BUG
    if cause == "unsupported":  # any caller may pass another layout without knowing it
        return Severity.HAZARD if check == "noncontiguous" else Severity.MISSING
    return Severity.HAZARD if cause in ("error", "nondeterministic") else Severity.DOUBT
