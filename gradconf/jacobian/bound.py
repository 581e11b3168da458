"""How unlikely small residuals are if a wrong entry exists. docs/probes.md derives this."""

from bisect import insort
from math import comb, inf, log
from typing import NamedTuple

from gradconf.function.draws import GRAIN
from gradconf.jacobian.verdict import Route

MISS = 1e-6  # the chance that a wrong entry is declared right, over all routes together
# Nearly every pass comes from the first route, where each factor of two in the budget counts.
SHARES: dict[Route, float] = {
    "probes": 0.9,
    "probes within the tolerance": 0.04,
    "ladders of steps": 0.04,
    "probes of single inputs": 0.01,
    "blocks of rows": 0.01,
}
MOST_PROBES = 32  # enough for the bound when each probe's chance is 0.4
# A probe's chance of missing a wrong entry: three good ones meet the bound, and six fair ones.
GOOD, FAIR, HOPELESS = 0.004, 0.04, 0.5


class Odds(NamedTuple):
    """How a probe is drawn."""

    density: float  # of each of its values
    has_weights: bool = True  # which sum the rows. Otherwise each row is compared alone.

    def chance(self, residual: float, grain: float = 0.0) -> float:
        """The most often that one probe leaves so small a residual, in units of a wrong entry.

        `grain` is the grid of its direction, if that is coarser than that of all draws.
        """
        found = 2 * self.density * residual * (2 * self.density if self.has_weights else 1)
        if not found < 1:
            return 1.0
        if found and self.has_weights:
            found *= 1 - log(found)
        return min(1.0, found + 2 * (GRAIN + self.density * grain))


class Evidence:
    """The probes of one route so far. It may be asked after each one."""

    def __init__(self, route: Route, part: float = 1.0) -> None:
        self._miss = MISS * SHARES[route] * part
        self._chances: list[float] = []
        self.is_enough = False

    def add(self, chance: float) -> None:
        insort(self._chances, chance)
        self.is_enough |= self._suffice(self._chances)

    def wanting(self, latest: float, chance: float, most: int) -> float:
        """How many probes with this chance would do after the `latest`, which is not added."""
        chances = sorted((*self._chances, latest))
        for count in range(1, most + 1):
            insort(chances, chance)
            if self._suffice(chances):
                return count
        return inf

    def _suffice(self, chances: list[float]) -> bool:
        total = len(chances)
        # The budget is shared among all the totals and ranks at which we might have stopped.
        return any(
            comb(total, rank) * chances[rank - 1] ** rank <= self._miss / (total * (total - 1) ** 2)
            for rank in range(total, 1, -1)
        )
