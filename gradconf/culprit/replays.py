"""Taking suspects out of the function, to see which ones a mismatch depends on."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from itertools import combinations

from gradconf.culprit.cuts import Cuts
from gradconf.culprit.functions import Functions
from gradconf.culprit.hooks import Hooks
from gradconf.culprit.tap import Line
from gradconf.culprit.witness import SHARP, Witness
from gradconf.custom.identity import Identity

Suspect = Identity | str | Line  # a Function, a hook, or the cuts of a line

_CLOSE = 3 * SHARP  # of the mismatch: the error of the witness, of a share, and of their sum
_MOST_REPLAYS = 96  # halving finds a few among a thousand lines in so many


class Replays:
    """`functions` has measured the shares of the calls, if it could."""

    def __init__(self, witness: Witness, functions: Functions) -> None:
        self.cuts = Cuts()
        self._hooks = Hooks()
        self._witness = witness
        self._functions = functions
        self._shares = functions.shares(witness.step)
        self._room = _CLOSE * abs(witness.mismatch)
        self._left = _MOST_REPLAYS

    def guilty(self) -> list[Suspect]:
        """Suspects that together explain the mismatch, and of which none can be spared."""
        functions: list[Suspect] = [*self._shares]
        for each in functions:
            if self._explains([each]):
                return [each]
        self._by_autograd(())
        hooks: list[Suspect] = [*self._hooks.found]
        if hooks and self._explains(hooks):  # before the cuts, whose replays cost more
            return self._fewest(hooks)
        binding = self._witness.call.binding
        with self.cuts.on(binding):
            binding.call(binding.tensors)
        self._witness.by_differences(self.cuts)
        cuts: list[Suspect] = [*self.cuts.moving]
        # A hook may put right what is wrong elsewhere, and then it must stay.
        for start in (cuts + functions, hooks + cuts + functions, *([each] for each in hooks)):
            if start and self._explains(start):
                return self._fewest(start)
        return []

    def _fewest(self, suspects: list[Suspect]) -> list[Suspect]:
        for group in _groups(suspects):
            suspects = self._without(group, suspects)
        # Two may undo each other, as a cut does with the Function that supplies its gradient.
        for pair in combinations(suspects, 2):
            suspects = self._without(pair, suspects) if set(pair) < set(suspects) else suspects
        return suspects if self._left > 0 else []

    def _without(self, group: Collection[Suspect], suspects: list[Suspect]) -> list[Suspect]:
        others = [each for each in suspects if each not in group]
        return others if 0 < len(others) < len(suspects) and self._explains(others) else suspects

    def _explains(self, suspects: Collection[Suspect]) -> bool:
        """Whether the mismatch goes with these hooks muted, cuts held and shares taken off."""
        witness, shares = self._witness, self._shares
        functions = [each for each in suspects if isinstance(each, Identity)]
        hooks = [each for each in suspects if isinstance(each, str)]
        self.cuts.held = {each for each in self.cuts.moving if each in suspects}
        self._left -= bool(hooks or self.cuts.held)
        if self._left <= 0:
            return False
        analytical = self._by_autograd(hooks) if hooks else witness.analytical
        numerical = witness.numerical
        if self.cuts.held:  # which also changes what the Functions get
            binding = witness.call.binding
            with self.cuts.on(binding), self._functions.on(binding) if functions else nullcontext():
                numerical = witness.by_differences()
            shares = self._functions.shares(witness.step)
        return abs(analytical - numerical - sum(shares[each] for each in functions)) <= self._room

    def _by_autograd(self, muted: Collection[str]) -> float:
        self._hooks.muted = muted
        with self._hooks.listening():
            return self._witness.by_autograd(self._hooks)


def _groups(items: list[Suspect]) -> Iterator[list[Suspect]]:
    """Halves, then quarters, and so on down to single items."""
    size = len(items)
    while size > 1:
        size = (size + 1) // 2
        yield from (items[start : start + size] for start in range(0, len(items), size))
