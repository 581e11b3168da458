"""Slopes at tiny steps, at places along a large one.

On a staircase they are the same everywhere, though the large step shows another. Over a pole,
kinks or a fine wave they vary, and the large step shows their mean.
"""

from math import ceil, copysign, log2, sqrt
from statistics import fmean

from torch import Tensor

from gradconf.function.draws import Draws
from gradconf.oracles.ladder import RUNG, UNDER_A_STAIR, upward
from gradconf.oracles.line import Line
from gradconf.oracles.precision import MARGIN
from gradconf.oracles.stencils import Estimate

_PLACES = 8  # whose slopes all have one sign by chance in a zigzag once in 250 times
_MOST = 3 / 4  # of the places lie between two jumps; in a wave so many agree once in 50 times
_SPACINGS = 64  # by which a tiny step must move the value, for the slopes that are told apart


def blurs_features(line: Line, row: Tensor, slope: float, claimed: float) -> bool:
    """Whether `slope` is only a mean over a pole or over kinks, where small steps show `claimed`.

    Two sizes of steps must tell, since one may be that of some stairs.
    """
    __tracebackhide__ = True
    distance = abs(claimed - slope)

    def is_blurred(tiny: float) -> bool:
        here = float(line.changes([tiny], row)) / tiny
        if not abs(here - claimed) < distance * (1 - 1 / MARGIN):
            return False
        elsewhere = fmean(_along(line, row, line.first, tiny))
        return not abs(elsewhere - here) < abs(here - slope) / MARGIN

    tinies = _tinies(line, row, distance)
    return bool(tinies) and all(map(is_blurred, tinies))


def is_handed_on(line: Line, claimed: float) -> bool:
    """Whether more and more rows share the `claimed` slope as the step grows, as in a sort.

    That shows kinks which lie too close together for any step that rounding leaves room for.
    """
    __tracebackhide__ = True
    far, near = line.differences.changes(line.direction, (line.first, line.first / RUNG))
    spreads = int(far.count_nonzero()) > RUNG / 2 * max(1, int(near.count_nonzero()))
    return spreads and abs(float(far.sum()) / line.first - claimed) < abs(claimed) / MARGIN


def hangs_on_a_tie(line: Line, row: Tensor) -> bool:
    """Whether the slope along one input changes at once when the others move, however little.

    So it does where three values are tied in a sort, though no input alone shows a corner there.
    """
    __tracebackhide__ = True
    differences, own = line.differences, line.direction
    others = Draws(own.device).vector(len(own)).mul(differences.room.scales / 2)
    others = differences.room.fitted(others.masked_fill_(own != 0, 0), line.first, both_ways=False)

    def change(step: float) -> float:
        ahead, behind = (differences.changes(others + s * own, (step,), row)[0] for s in (1, -1))
        return float((ahead - behind) / 2 - line.rise(step, row)) / step

    # Curvature would shrink with the step, and rounding would grow.
    step = line.first / RUNG**2
    far, rounding = change(step), MARGIN * float(line.rounding(row)) / step
    if not abs(far) > rounding:
        return False
    return all(abs(change(step / RUNG**n) - far) < abs(far) / MARGIN**2 for n in (1, 2))


def confirmed_over_stairs(line: Line, row: Tensor, slope: float, claimed: float) -> list[Estimate]:
    """Estimates at large steps that show `claimed`, if `slope` is only that between the jumps."""
    __tracebackhide__ = True
    room = abs(claimed - slope) / 2
    windows = {reach: line.window(reach, row) for reach in upward(line, line.first)}
    confirming = [
        reach
        for reach, (found, error) in windows.items()
        if abs(float(found) - claimed) + MARGIN * float(error) < room
    ]
    for tiny in _tinies(line, row, 2 * room) if confirming else ():
        here = float(line.changes([tiny], row)) / tiny
        alike = sum(abs(each - here) < room for each in _along(line, row, confirming[0], tiny))
        if abs(here - claimed) > room and alike >= _MOST * _PLACES:
            return [windows[reach] for reach in confirming]
    return []


def _tinies(line: Line, row: Tensor, distance: float) -> list[float]:
    """Steps that tell slopes so far apart, if they are tiny beside the line's first one."""
    differences = line.differences
    finest = line.finest * differences.own.roundoff / differences.precision.roundoff
    finest = max(finest, _SPACINGS * float(differences.spacing[row]) / distance)
    found = sorted({2.0 ** ceil(log2(max(finest, least))) for least in (0, UNDER_A_STAIR)})
    return found if found[-1] < line.first / _PLACES else []


def _along(line: Line, row: Tensor, reach: float, tiny: float) -> list[float]:
    """At uneven places, which keep in step with nothing, and are taken exactly."""
    __tracebackhide__ = True
    sides, grid = line.stencil.sides, _PLACES**2
    count = _PLACES // len(sides)
    places = [s * round(grid * sqrt(n / count)) / grid for n in range(1, count + 1) for s in sides]
    inwards = [copysign(tiny, each) for each in places]  # the reach may be all the room there is
    ends = (
        line.changes([reach * p - t, reach * p], row) for p, t in zip(places, inwards, strict=True)
    )
    return [float(outer - inner) / t for (inner, outer), t in zip(ends, inwards, strict=True)]
