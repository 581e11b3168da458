"""Why an entry does not agree, and the message that says so."""

from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

from torch import Tensor

from gradconf.failure import CheckFailed, element, failure
from gradconf.function.modes import Mode, require_repeatable_values
from gradconf.function.space import Space
from gradconf.function.subject import Subject
from gradconf.numerics.differences import Estimate
from gradconf.numerics.hints import hint
from gradconf.numerics.tolerance import MARGIN, Tolerance


class Entry(NamedTuple):
    """One real number, or the two halves of a complex one along the last dimension."""

    rows: list[int]
    columns: list[int]
    analytical: Tensor
    rungs: Estimate
    steps: Tensor
    left: Tensor  # the one-sided slopes at each step
    right: Tensor


def diagnose(mode: Mode, tolerance: Tolerance, entry: Entry, atol: float) -> CheckFailed:
    subject = mode.subject
    errors = entry.rungs.error.norm(dim=-1)
    sizes = entry.rungs.slope.norm(dim=-1)
    differences = (entry.analytical - entry.rungs.slope).norm(dim=-1)
    best = int(errors.argmin())
    error, difference = float(errors[best]), float(differences[best])
    allowed = atol + tolerance.rtol * float(sizes[best])

    source, target = subject.inputs.place(entry.columns[0]), subject.outputs.place(entry.rows[0])
    fields: dict[str, Any] = {
        "input": source.path,
        "input_index": source.element,
        "output": target.path,
        "output_index": target.element,
        "analytical": _number(entry.analytical),
        "numerical": _number(entry.rungs.slope[best]),
    }
    of, wrt = _name(subject.outputs, entry.rows), _name(subject.inputs, entry.columns)
    autograd = f"autograd            {fields['analytical']:.6g}"
    numerical = f"finite differences  {fields['numerical']:.6g}"

    kink = _kink_level(subject, tolerance, entry)
    stable = error < inf and not difference <= allowed + MARGIN * error
    # Autograd rounds too, which shows in tiny derivatives, and most where nothing moves.
    if tolerance.follows_noise and difference < (1e-6 if sizes[best] else tolerance.rtol):
        stable = False
    if stable and kink is None and not _is_disputed(subject, tolerance, entry, best):
        noise = MARGIN * error * tolerance.follows_noise
        return failure(
            "wrong_gradient",
            f"wrong gradient of {of} with respect to {wrt}",
            autograd,
            numerical,
            f"difference {difference:.1e}, allowed {allowed + noise:.1e} (atol={atol:g}, "
            f"rtol={tolerance.rtol:g}{f', noise {noise:.1e}' if noise else ''})",
            hint(mode, tolerance, entry.rows[0], entry.columns[0], entry.analytical),
            **fields,
        )
    require_repeatable_values(subject, tolerance.nondet_tol)
    if kink is not None:
        return failure(
            "kink",
            f"{of} is not differentiable at {wrt} = {float(subject.point[entry.columns[0]]):.6g}",
            f"slope from the left   {_number(entry.left[kink]):.6g}",
            f"slope from the right  {_number(entry.right[kink]):.6g}",
            f"autograd              {fields['analytical']:.6g}",
            _refusal(subject),
            "This says nothing about the gradient. Move the input away from this point.",
            **fields,
        )
    return failure(
        "precision",
        f"finite differences cannot decide the gradient of {of} with respect to {wrt}",
        autograd,
        f"{numerical} +/- {error:.1e} (step {float(entry.steps[best]):.1e})",
        _refusal(subject),
        _limit(subject, tolerance, entry, allowed),
        **fields,
    )


def require_finite_values(subject: Subject) -> None:
    __tracebackhide__ = True
    if subject.magnitude < inf or subject.value.isfinite().all():
        return
    row = int((~subject.value.isfinite()).nonzero()[0])
    place = subject.outputs.place(row)
    raise failure(
        "precision",
        f"{element(place.path, place.element)} is {float(subject.value[row])}, "
        "so it has no finite difference",
        "Choose inputs inside the function's domain, or return only the finite elements.",
        output=place.path,
        output_index=place.element,
    )


def _is_disputed(subject: Subject, tolerance: Tolerance, entry: Entry, best: int) -> bool:
    """Whether the steadiest rung may be a false plateau, since other steps side with autograd."""
    analytical, slope, steps = entry.analytical, entry.rungs.slope[best], entry.steps
    size, difference = float(analytical.norm()), float((analytical - slope).norm())
    if tolerance.is_half:
        return True
    if not difference > max(size, float(slope.norm())) / 5 or difference == inf:
        return False
    value = float(subject.value[entry.rows].norm())
    if not slope.any():  # rounding inside the function may have swallowed the steps
        still = (entry.left.norm(dim=-1) == 0) & (entry.right.norm(dim=-1) == 0)
        reach = float((steps * still).max())
        larger = ((entry.left + entry.right) / 2 - analytical).norm(dim=-1)
        if size * reach < 256 * tolerance.roundoff * max(value, 1) or (larger < size / 4).sum() > 1:
            return True
    # Among crowded kinks, or on a staircase, only the smallest steps see the slope here.
    telling = (tolerance.roundoff * value / steps < difference / 8) & (steps <= steps[best])
    return (size > 0 or not tolerance.is_double) and any(
        (telling & ((side - analytical).norm(dim=-1) < difference / 50)).any()
        for side in (entry.left, entry.right)
    )


def _kink_level(subject: Subject, tolerance: Tolerance, entry: Entry) -> int | None:
    """A step at which the one-sided slopes differ, if they do so regularly and do not close."""
    gaps = (entry.right - entry.left).norm(dim=-1).tolist()
    steps = entry.steps.tolist()
    if not any(gap < inf for gap in gaps):  # the edge of the domain
        return len(steps) // 2
    rounding = 64 * tolerance.roundoff * float(subject.value[entry.rows].norm())
    smooth_above = (entry.rungs.error.norm(dim=-1) < entry.rungs.slope.norm(dim=-1) / 1000).any()
    for level in range(len(gaps) - 4):
        run = gaps[level : level + 5]
        if not (min(run) > tolerance.atol and run[0] * steps[level] > rounding):
            continue
        ratios = [finer / coarser for finer, coarser in pairwise(run)]
        if min(ratios) > 0.9 and max(ratios) < 1.1 * min(ratios):
            visible = [below for below in range(level) if run[0] * steps[below] > rounding]
            only_near = any(gaps[below] < run[0] / 2 for below in visible)
            rounded = min(ratios) > 3 and smooth_above  # a jump in the last digit
            return None if only_near or rounded else level + 2
    return None


def _limit(subject: Subject, tolerance: Tolerance, entry: Entry, allowed: float) -> str:
    dtype = str(tolerance.dtype).removeprefix("torch.")
    value = float(subject.value[entry.rows].norm())
    if tolerance.is_half:
        return f"{dtype} has too few digits. Check the same function in float64 or float32."
    if not tolerance.is_double and tolerance.chosen:
        given = " and ".join(sorted(tolerance.chosen))
        return f"{dtype} is too coarse for the {given} that was set. Unset it, or use float64."
    if not tolerance.is_double:
        return f"Rounding in {dtype} hides it. Use float64, or inputs with larger gradients."
    if tolerance.roundoff * value / tolerance.eps > allowed / 16:
        return f"Rounding of a value as large as {value:.1e} hides a step. Scale the inputs down."
    return (
        "The function is noisier than float64. Look for a float32 step or a loosely converged "
        "iteration in it, or raise eps."
    )


def _refusal(subject: Subject) -> str:
    error = subject.last_error
    first_line = str(error).partition("\n")[0][:200]
    return f"Near the input it raised {type(error).__name__}: {first_line}" if error else ""


def _number(halves: Tensor) -> float | complex:
    return complex(*halves.tolist()) if len(halves) == 2 else float(halves)


def _name(space: Space, positions: list[int]) -> str:
    place = space.place(positions[0])
    half = len(set(positions)) < len(place.positions)
    suffix = (".real", ".imag")[place.positions.index(positions[0])] if half else ""
    return element(place.path, place.element) + suffix
