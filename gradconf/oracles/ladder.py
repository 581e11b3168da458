"""A slope and its error for each row, from a ladder of reaches that grow fourfold.

A row climbs as far as its noise demands, and descends to clear kinks and curvature. Where the two
ends disagree, the smaller steps are right, unless the row is a staircase: a rounded term or a
bisection stands still between its jumps, and only the larger steps see its slope.
"""

from collections.abc import Callable, Iterator
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from gradconf.oracles.line import EVERY_ROW, Line, Rows
from gradconf.oracles.precision import MARGIN, TORCH_STEP
from gradconf.oracles.stencils import Estimate

RUNG = 4
# The misfit of noise stays as it is from rung to rung, within the scatter of its estimate. That
# of a kink grows fourfold, and of curvature 256-fold.
_STILL_NOISE = 8
# A sort's slope beyond a kink equals that before it within 1/128 by chance in about one row of
# 150. Three reaches in a row make that one in three million.
_CLEAR_AMONG_MANY, _REACHES = 128, 3
_CLEAR_IF_STRAIGHT = 2**16  # with no curvature to allow for, even two kinks seldom look like a jump
_CLEAR_ALONE = 8  # for one entry: a secant within this part of two slopes' gap is on one of them
_LONG_SUM = 256  # spacings of an output's largest value: the most misfit that its rounding leaves
_INSIDE_A_STAIR = 256  # a clean window may end just short of a jump, so measure well inside it
UNDER_A_STAIR = 2.0**-30  # a 32nd of the narrowest stair that a single difference could fit on
# Of an output: a jump as low as this is a rounding, even if too few lie in reach to show a slope.
_LAST_DIGITS = 2.0**-13

Aim = Callable[[Estimate], Tensor]  # the error that is small enough, for each row


class Measured(NamedTuple):
    estimate: Estimate
    on_stairs: Tensor  # for each row


def fixed_aim(error: float) -> Aim:
    return lambda estimate: torch.full_like(estimate.error, error)


def measure(line: Line, aim: Aim, rows: Tensor | None = None) -> Measured:
    __tracebackhide__ = True
    first = line.window(line.first, EVERY_ROW if rows is None else rows)
    if (first.error <= aim(first)).all():
        return Measured(first, torch.zeros_like(first.error, dtype=torch.bool))
    rows = torch.arange(len(first.slope), device=first.slope.device) if rows is None else rows
    coarse, wanted = _climb(line, aim, rows, first)
    fine, lowest = _descend(line, wanted, rows, first, coarse.error)
    best = fine.where((fine.error < coarse.error) | _conflict(fine, coarse), coarse)
    below = ((fine.error < first.error) & (fine.error < coarse.error)).nonzero()[:, 0]
    stairs = below[_on_a_staircase(line, fine.of(below), rows[below], lowest)]
    on_stairs = torch.zeros_like(rows, dtype=torch.bool)
    if len(stairs):
        best.slope[stairs], best.error[stairs] = _over_many_stairs(line, rows[stairs], line.first)[
            -1
        ]
        on_stairs[stairs] = True
    return Measured(best, on_stairs)


def over_the_stairs(line: Line, row: Tensor, near: Estimate, distance: float) -> list[Estimate]:
    """What the slope of one row may be at larger steps, if `near` may be only that of one stair.

    `distance` is what is to be explained: how far autograd is from `near`.
    """
    __tracebackhide__ = True
    differences, rough, height = line.differences, inf, 0.0
    value = float(differences.largest_spacing[row]) / differences.own.roundoff
    for reach in upward(line, line.first):
        window = line.window(reach, row)
        conflict = bool(_conflict(window, near))
        if rough == inf and (conflict or MARGIN**2 * window.error >= distance):
            # The first jump is best seen at the first reach that is not clean.
            height = line.jump_height(float(near.slope), distance, reach, row)
            misfit = float(window.error) * reach
            if differences.own.is_double and misfit < _LONG_SUM * float(line.rounding(row)):
                height = height or misfit  # stairs so low are lost in the rounding of the value
            if not height:
                return []  # it is curvature or a kink that is rough
            if height < _LAST_DIGITS * value:
                output = differences.subject.outputs.part_at(int(row))
                differences.stairs[output] = max(differences.stairs[output], height)
            if height * line.stencil.misfit_gain * MARGIN**3 > distance * reach:
                rough = reach  # otherwise higher stairs may follow
        if rough < inf and (conflict or height < _LAST_DIGITS * value):
            return _over_many_stairs(line, row, rough, height)
    return []


def keeps_its_slope(line: Line, row: Tensor, near: Estimate, distance: float) -> bool:
    """Whether the widest steps confirm `near`, so that no stairs can explain the `distance`."""
    __tracebackhide__ = True
    reaches = line.widest, line.widest / RUNG  # at one alone, curvature may make up the distance
    secants = (line.rise(reach, row) / reach for reach in reaches)
    return all(abs(float(each - near.slope)) < distance / MARGIN**2 for each in secants)


def has_jumps(line: Line, reach: float, least: float, is_straight: bool) -> bool:
    """Whether jumps within a reach add more than `least` to the slope of any row."""
    __tracebackhide__ = True
    tiny = max(UNDER_A_STAIR, line.finest)
    slope = line.changes([tiny], EVERY_ROW)[0].div_(tiny)
    near = Estimate(slope, slope.new_tensor(least / MARGIN).expand_as(slope))
    clear = _CLEAR_IF_STRAIGHT if is_straight else _CLEAR_AMONG_MANY
    return bool(len(_jumping(line, near, EVERY_ROW, reach, tiny, clear)[0]))


def upward(line: Line, reach: float) -> Iterator[float]:
    yield reach
    while reach < line.widest:
        yield (reach := min(reach * RUNG, line.widest))


def _over_many_stairs(
    line: Line, rows: Tensor, start: float, height: float = 0.0
) -> list[Estimate]:
    """The best estimate above a reach that shows jumps, whose height may only then be known.

    An accusation comes with a `height`. It counts as noise, since stairs in step with the nodes
    leave no misfit, and an estimate then gives way to one over higher stairs. Since those may
    be a pole instead, the estimates that the best one contradicts are listed before it.
    """
    __tracebackhide__ = True
    best = first = line.window(start, rows)
    loudest = (best.error * start).clamp_(min=height * line.stencil.noise_gain)
    best, level, overruled = best._replace(error=best.error + inf), loudest, []
    for reach in upward(line, min(start * RUNG, line.widest)):
        window, before = line.window(reach, rows), loudest
        loudest = loudest.maximum(window.error * reach)
        is_higher = (loudest < RUNG / 2 * before) & (loudest > RUNG**3 * level) & bool(height)
        is_better = (loudest / reach < best.error) | is_higher
        wider = Estimate(window.slope, loudest / reach)
        if not height:
            is_better &= ~_conflict(wider, first) | (best.error == inf)
        elif is_better & _conflict(wider, best):
            overruled.append(best)
        best = wider.where(is_better, best)
        level = loudest.where(is_better, level)
    return [*overruled, best]


def _conflict(first: Estimate, second: Estimate) -> Tensor:
    return (first.slope - second.slope).abs_() > MARGIN * (first.error + second.error)


def _climb(line: Line, aim: Aim, rows: Tensor, first: Estimate) -> tuple[Estimate, Tensor]:
    """The best estimate from the first reach up, and the error that was aimed for."""
    __tracebackhide__ = True
    best, reach = Estimate(first.slope.clone(), first.error.clone()), line.first
    noise, wanted = first.error * reach, aim(first)
    loudest = noise.clone()
    active = ((best.error > wanted) & (noise < inf)).nonzero()[:, 0]
    while len(active) and reach < line.widest:
        reach = min(reach * RUNG, line.widest)
        window, before = line.window(reach, rows[active]), best.of(active)
        # One window's misfit is often small by chance, but noise that was seen has not gone.
        loudest[active] = misfit = loudest[active].maximum(window.error * reach)
        window = Estimate(window.slope, misfit / reach)
        better = (window.error < before.error) & ~_conflict(window, before)
        best.slope[active], best.error[active] = window.where(better, before)
        wanted = aim(best) if better.any() else wanted
        is_noise = misfit <= _STILL_NOISE * noise[active]
        active = active[is_noise & (best.error[active] > wanted[active])]
    return best, wanted


def _descend(
    line: Line, wanted: Tensor, rows: Tensor, first: Estimate, to_beat: Tensor
) -> tuple[Estimate, float]:
    """The best estimate from the first reach down, and the lowest reach that gave one."""
    __tracebackhide__ = True
    best, reach = Estimate(first.slope.clone(), first.error.clone()), line.first
    lowest, active = reach, (to_beat > wanted).nonzero()[:, 0]
    innermost = min(map(abs, line.stencil.nodes))
    while len(active) and (reach := reach / RUNG) * innermost >= line.finest:
        error = torch.minimum(best.error[active], to_beat[active])
        unavoidable = line.rounding(rows[active]) * (line.stencil.noise_gain / reach)
        active = active[(error > wanted[active]) & (error > unavoidable)]
        if len(active):
            window, before = line.window(reach, rows[active]), best.of(active)
            better = window.error < before.error
            best.slope[active], best.error[active] = window.where(better, before)
            lowest = reach if better.any() else lowest
            # A misfit of the size of rounding that no longer shrinks is noise.
            is_slight = (
                window.error * reach <= _LONG_SUM * line.differences.largest_spacing[rows[active]]
            )
            active = active[better | ~is_slight]
    return best, lowest


def _on_a_staircase(line: Line, near: Estimate, rows: Tensor, lowest: float) -> Tensor:
    """Which of the rows left more than one jump behind them on the way down."""
    __tracebackhide__ = True
    if not len(rows):
        return rows
    found, heights = _jumping(
        line, near, rows, line.first, lowest / _INSIDE_A_STAIR, _CLEAR_AMONG_MANY
    )
    return found[((heights - heights[0]).abs() > heights[0].abs() / 2).any(0)]


def _jumping(
    line: Line, near: Estimate, rows: Rows, first: float, tiny: float, clear: float
) -> tuple[Tensor, Tensor]:
    """Which of the rows have jumps within each of a few reaches, and the heights of these."""
    __tracebackhide__ = True
    height = first * line.jumps(near, first, tiny, rows, clear)
    found = height.nonzero()[:, 0]
    heights, reach = height[None, found], first
    while len(found) and len(heights) < _REACHES and reach < line.widest:
        reach = min(2 * reach, line.widest)
        among = found if isinstance(rows, slice) else rows[found]
        height = reach * line.jumps(near.of(found), reach, tiny, among, clear)
        found, heights = found[height != 0], torch.cat([heights, height[None]])[:, height != 0]
    return found, heights


def stair_width(line: Line, row: Tensor, slope: float, other: float, allowed: float) -> float:
    """How far one side keeps to `slope`; NaN if its first telling step shows the `other` slope."""
    __tracebackhide__ = True
    rounding, doubt = float(line.rounding(row)), abs(slope - other) / _CLEAR_ALONE
    step, width = max(line.finest, TORCH_STEP / 2, rounding / doubt), 0.0
    while step <= line.widest and width < line.differences.precision.stair:
        secant = float(line.changes([step], row)) / step
        if not width and abs(secant - other) < doubt:
            return nan
        if not abs(secant - slope) <= min(doubt, allowed + rounding / step):
            break
        step, width = 2 * step, step
    return width
