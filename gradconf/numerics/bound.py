"""How unlikely small residuals are if a wrong entry exists. docs/probes.md derives this."""

from bisect import insort
from math import comb, log

from gradconf.function.draws import GRAIN

MISS = 1e-6


def chance(residual: float, fault: float, grain: float = GRAIN) -> float:
    """The most often that one probe leaves so small a residual, given an entry off by `fault`."""
    if not 4 * residual < fault:
        return 1.0
    ratio = 4 * residual / fault
    return min(1.0, (ratio * (1 - log(ratio)) if ratio else 0.0) + 2 * grain)


class Evidence:
    """The probes of one group of rows so far. It may be asked after each one."""

    def __init__(self) -> None:
        self._chances: list[float] = []
        self.is_enough = False

    def add(self, chance: float) -> None:
        insort(self._chances, chance)
        total = len(self._chances)
        # The budget is shared among all the totals and ranks at which we might have stopped.
        self.is_enough |= any(
            comb(total, rank) * self._chances[rank - 1] ** rank <= MISS / (total * (total - 1) ** 2)
            for rank in range(2, total + 1)
        )
