"""What a comparison has shown."""

from enum import Enum
from typing import Literal, NamedTuple

Route = Literal[
    "no entries",
    "probes",
    "probes within the tolerance",
    "ladders of steps",
    "groups of inputs",
    "probes of single inputs",
    "blocks of rows",
    "the full Jacobian",
    "torch's checker",
    "a reference",
    "a wider dtype",
]


class Shown(Enum):
    PROVEN = "right, within the miss bound or entry by entry"
    WITHIN_NOISE = "in agreement within the measured noise"
    WRONG = "wrong at an entry, or in a region"
    NONLINEAR = "not linear in its vector, so no Jacobian at all"
    KINK = "not differentiable at the inputs"
    DISPUTED = "different, though rounding in autograd or a staircase may be the reason"
    IMPRECISE = "hidden by noise"
    NOT_FINITE = "without a finite value"
    TOO_LARGE = "in need of more work than is allowed"


class Entry(NamedTuple):
    """An entry of the Jacobian. A complex one has two cells, each a row and a column."""

    cells: list[tuple[int, int]]
    analytical: list[float]
    numerical: list[float]
    error: float
    allowed: float
    atol: float
    left: list[float]
    right: list[float]


class Region(NamedTuple):
    """Inputs that are too faint to be judged alone, moved together."""

    row: int
    input: int
    box: list[range]  # for each dimension of the input
    analytical: float
    numerical: float
    error: float


class Nonlinearity(NamedTuple):
    position: int  # in the result: an input for reverse mode, an output for forward mode
    whole: float
    summed: float
    split: str  # what the vector was split into
    output: int | None = None


class Unresolved(NamedTuple):
    """A block of the Jacobian that stays under the noise even as a whole."""

    output: int
    input: int
    share: float  # the error, relative to the derivative


class Work(NamedTuple):
    entries: int
    passes: int


Detail = Entry | Region | Nonlinearity | Unresolved | Work | int | None


class Verdict(NamedTuple):
    shown: Shown
    detail: Detail = None  # for a value that is not finite, its row
    route: Route = "probes"
    evaluations: int = 0

    @property
    def passed(self) -> bool:
        return self.shown in (Shown.PROVEN, Shown.WITHIN_NOISE)

    @property
    def within_noise(self) -> bool:
        return self.shown is Shown.WITHIN_NOISE

    @property
    def rank(self) -> int:
        """Of two failures, the one that says more has the lower rank."""
        return list(Shown).index(self.shown)

    @property
    def is_bug(self) -> bool:
        return self.shown in (Shown.WRONG, Shown.NONLINEAR)
