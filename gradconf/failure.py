"""The error that a failed check raises."""

from typing import Any, Literal

from torch.autograd.gradcheck import GradcheckError as GradcheckError

Cause = Literal[
    "wrong_gradient",
    "wrong_output",
    "by_design",
    "mutation",
    "nondeterministic",
    "vacuous",
    "kink",
    "precision",
    "too_large",
    "unsupported",
]
WRONG = ("wrong_gradient", "wrong_output")
UNDECIDED = ("precision", "too_large")


class CheckFailed(GradcheckError):
    """A check failed. The fields that describe a Jacobian entry are `None` if none is at fault."""

    check: str = ""  # filled in by the runner, since the numerics serve several checks
    input: str | None = None
    output: str | None = None
    input_index: tuple[int, ...] | None = None
    output_index: tuple[int, ...] | None = None
    analytical: float | complex | None = None
    numerical: float | complex | None = None
    region: tuple[slice, ...] | None = None  # bounds the elements at fault, where that is known
    operator: str | None = None  # what an `unsupported` error blames, where that is known
    culprit: str | None = None  # what inside the function is to blame, with its file and line

    def __init__(self, cause: Cause, text: str, **fields: Any) -> None:
        super().__init__(text)
        self.cause = cause
        self.text = text
        vars(self).update(fields)

    def __str__(self) -> str:
        return f"{self.check}: {self.text}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.text), vars(self)


class CheckNotImplemented(CheckFailed, NotImplementedError):
    """An `unsupported` failure where torch raises `NotImplementedError`."""


class CheckOverflowed(CheckFailed):
    """A `precision` failure where the true values exceed the range of the dtype."""


def failure(cause: Cause, headline: str, *details: str, **fields: Any) -> CheckFailed:
    return CheckFailed(cause, "\n  ".join((headline, *filter(None, details))), **fields)


def overwritten(what: str) -> CheckFailed:
    return failure(
        "mutation",
        f"backward overwrote {what}",
        "Other parts of a graph may share that tensor. Clone it before writing to it.",
    )


def element(path: str, index: tuple[int, ...]) -> str:
    """One element of a tensor, as the user would index it."""
    return f"{path}[{', '.join(map(str, index))}]" if index else path
