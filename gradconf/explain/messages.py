"""The failure for each verdict that is no pass."""

from math import inf
from typing import Any

from gradconf.explain.hints import hint
from gradconf.explain.mismatches import dtype_name
from gradconf.explain.regions import named
from gradconf.failure import CheckFailed, element, failure
from gradconf.function.space import Space
from gradconf.function.subject import Subject
from gradconf.jacobian.comparison import Limits
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.tolerance import Tolerance
from gradconf.jacobian.verdict import Entry, Nonlinearity, Region, Shown, Unresolved, Verdict, Work
from gradconf.oracles.differences import Differences
from gradconf.oracles.precision import MARGIN

_NOISIER = 100  # times what the rounding of its values explains, an error has another source


def explain(
    verdict: Verdict, jacobian: Jacobian, tolerance: Tolerance, limits: Limits
) -> CheckFailed:
    __tracebackhide__ = True
    subject, differences = jacobian.subject, jacobian.differences
    match verdict.shown, verdict.detail:
        case Shown.WRONG, Entry() as entry:
            return _wrong_entry(entry, jacobian, tolerance)
        case Shown.WRONG, Region() as region:
            return _wrong_region(region, jacobian)
        case Shown.NONLINEAR, Nonlinearity() as found:
            return _nonlinear(found, jacobian)
        case Shown.KINK, Entry() as entry:
            return _kink(entry, subject)
        case Shown.DISPUTED | Shown.IMPRECISE, Entry() as entry:
            return _imprecise(entry, differences, tolerance)
        case Shown.IMPRECISE, Unresolved(output, input, share):
            of, wrt = subject.outputs.parts[output].path, subject.inputs.parts[input].path
            return failure(
                "precision",
                f"finite differences cannot decide the gradient of {of} with respect to {wrt}",
                f"Even when all of it moves, the noise is {share:.0%} of the change." * (share < 1),
                _limit(differences, tolerance, subject.outputs.parts[output].start, 0),
                input=wrt,
                output=of,
            )
        case Shown.NOT_FINITE, int(row):
            place = subject.outputs.place(row)
            return failure(
                "precision",
                f"{element(place.path, place.element)} is {float(subject.value[row])}, "
                "so it has no finite difference",
                "Choose inputs inside the function's domain, or return only the finite elements.",
                output=place.path,
                output_index=place.element,
            )
        case Shown.TOO_LARGE, Work() as work:
            return too_large(work, limits)
    return failure(
        "precision",
        "probes differ from finite differences, but no wrong entry could be confirmed",
        "Set fast_mode=False to decide with the full Jacobian.",
    )


def too_large(work: Work, limits: Limits) -> CheckFailed:
    if work.entries > limits.entries:
        size, limit = f"has {work.entries:,} entries", f"max_jacobian_entries={limits.entries:,}"
    else:
        size, limit = f"takes {work.passes:,} passes", f"max_passes={limits.passes:,}"
    return failure(
        "too_large",
        f"undecided without the full Jacobian, which {size}",
        f"The limit is {limit}.",
        "Use smaller inputs, raise the limit, or set fast_mode=True for a weaker verdict.",
    )


def _wrong_entry(entry: Entry, jacobian: Jacobian, tolerance: Tolerance) -> CheckFailed:
    of, wrt, fields = _describe(entry, jacobian.subject)
    difference = abs(fields["analytical"] - fields["numerical"])
    noise = f", noise {MARGIN * entry.error:.1e}" * (not jacobian.differences.precision.is_double)
    return failure(
        "wrong_gradient",
        f"wrong gradient of {of} with respect to {wrt}",
        f"autograd            {fields['analytical']:.6g}",
        f"finite differences  {fields['numerical']:.6g}",
        f"difference {difference:.1e}, allowed {entry.allowed:.1e} "
        f"(atol={entry.atol:.2g}, rtol={tolerance.rtol:g}{noise})",
        hint(jacobian, *entry.cells[0], is_finite=difference < inf),
        **fields,
    )


def _wrong_region(region: Region, jacobian: Jacobian) -> CheckFailed:
    subject = jacobian.subject
    target, source = subject.outputs.place(region.row), subject.inputs.parts[region.input]
    box = tuple(slice(span.start, span.stop) for span in region.box)
    wrt = named(source.path, box, source.shape)
    return failure(
        "wrong_gradient",
        f"wrong gradient of {element(target.path, target.element)} with respect to {wrt}",
        "Each entry is too faint to be judged alone. With these inputs moved together:",
        f"autograd            {region.analytical:.6g}",
        f"finite differences  {region.numerical:.6g} +/- {region.error:.1e}",
        hint(jacobian, region.row, source.start, is_finite=abs(region.analytical) < inf),
        input=source.path,
        output=target.path,
        output_index=target.element,
        region=box,
    )


def _nonlinear(found: Nonlinearity, jacobian: Jacobian) -> CheckFailed:
    place = jacobian.target.place(found.position)
    name, side = element(place.path, place.element), jacobian.side
    fields: dict[str, Any] = {side: place.path, f"{side}_index": place.element}
    if found.output is not None:
        fields["output"] = path = jacobian.source.parts[found.output].path
        return failure(
            "wrong_gradient",
            f"the gradient of {name} from {path} changes when the other outputs are unused",
            f"with zeros for them   {found.whole:.6g}",
            f"with None for them    {found.summed:.6g}",
            "Hint: backward gets None for an unused output once set_materialize_grads is off.",
            **fields,
        )
    return failure(
        "wrong_gradient",
        f"the {jacobian.product_name} of {name} is not linear in {jacobian.vector_name}",
        f"from a dense one           {found.whole:.6g}",
        f"summed over its pieces     {found.summed:.6g}",
        f"Hint: these were {found.split}. Look for abs, clamp, or a shortcut for zeros.",
        **fields,
    )


def _kink(entry: Entry, subject: Subject) -> CheckFailed:
    of, wrt, fields = _describe(entry, subject)
    is_tie = abs(_number(entry.left) - _number(entry.right)) <= entry.allowed
    return failure(
        "kink",
        f"{of} is not differentiable at {wrt} = {float(subject.point[entry.cells[0][1]]):.6g}",
        f"slope from the left   {_number(entry.left):.6g}",
        f"slope from the right  {_number(entry.right):.6g}",
        f"autograd              {fields['analytical']:.6g}",
        _refusal(subject),
        "The slope changes at once when other inputs move too, as in a tie." * is_tie,
        "This says nothing about the gradient. Move the input away from this point.",
        **fields,
    )


def _imprecise(entry: Entry, differences: Differences, tolerance: Tolerance) -> CheckFailed:
    of, wrt, fields = _describe(entry, differences.subject)
    return failure(
        "precision",
        f"finite differences cannot decide the gradient of {of} with respect to {wrt}",
        f"autograd            {fields['analytical']:.6g}",
        f"finite differences  {fields['numerical']:.6g} +/- {entry.error:.1e}",
        _refusal(differences.subject),
        _limit(differences, tolerance, entry.cells[0][0], entry.error),
        **fields,
    )


def _limit(differences: Differences, tolerance: Tolerance, row: int, error: float) -> str:
    """What keeps the differences of a row from being sharper."""
    own, value = differences.own, abs(float(differences.subject.value[row]))
    name, inner = dtype_name(own.dtype), dtype_name(differences.precision.dtype)
    reach = differences.eps or own.widest_reach
    is_noisier = error * reach > _NOISIER * own.roundoff * value and error < inf
    if differences.inner is not None:
        return (
            f"A term inside the function is rounded to {inner}, by a cast "
            f"or by autocast. Keep it in {name} for the check."
        )
    if own.is_half:
        return f"{name} has too few digits. Check the same function in float64 or float32."
    if differences.eps is not None and not is_noisier:
        return f"Rounding in {name} hides a step of eps={differences.eps:g}. Unset eps."
    if not own.is_double and tolerance.is_tight:
        return f"{name} is too coarse for the tolerance that was set. Unset it, or use float64."
    if is_noisier:
        return (
            f"The function is noisier than {name}. Look for an iteration that stops early, "
            "a bisection, or large terms that cancel."
        )
    if own.is_double:
        return f"Rounding of a value as large as {value:.1e} hides a step. Scale the inputs down."
    return f"Rounding in {name} hides it. Use float64, or inputs with larger gradients."


def _describe(entry: Entry, subject: Subject) -> tuple[str, str, dict[str, Any]]:
    rows, columns = zip(*entry.cells, strict=True)
    source, target = subject.inputs.place(columns[0]), subject.outputs.place(rows[0])
    fields = {
        "input": source.path,
        "input_index": source.element,
        "output": target.path,
        "output_index": target.element,
        "analytical": _number(entry.analytical),
        "numerical": _number(entry.numerical),
    }
    return _element(subject.outputs, rows), _element(subject.inputs, columns), fields


def _refusal(subject: Subject) -> str:
    return subject.last_error and f"Near the input it raised {subject.last_error}"


def _number(halves: list[float]) -> float | complex:
    return complex(*halves) if len(halves) == 2 else halves[0]


def _element(space: Space, positions: tuple[int, ...]) -> str:
    place = space.place(positions[0])
    half = len(set(positions)) < len(place.positions)
    suffix = (".real", ".imag")[place.positions.index(positions[0])] if half else ""
    return element(place.path, place.element) + suffix
