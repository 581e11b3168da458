"""The failure for each way in which a function differs from its twin."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from gradconf.explain import regions
from gradconf.failure import CheckFailed, CheckOverflowed, element, failure
from gradconf.function.space import unravel
from gradconf.function.subject import Subject
from gradconf.function.unsupported import summary
from gradconf.jacobian.products import WrongEntry
from gradconf.jacobian.row_terms import RowTerm
from gradconf.jacobian.weighing import Mismatch

_FITS = 0.25  # a pattern explains an error if it leaves no more than this share of it
_NEEDS_A_REFERENCE = "Pass reference=, a plain torch version of the function, to compare it with."


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def mismatch_failure(found: Mismatch, subject: Subject, truth: str) -> CheckFailed:
    """`truth` names the twin, such as "the reference"."""
    agreement, own = found.agreement, dtype_name(found.agreement.dtype)
    what = _what(found)
    fields: dict[str, Any] = {_side(found): found.path}
    match found.why:
        case "wrong":
            return _wrong(found, subject, truth)
        case "no truth":
            headline = f"{what} is NaN in {truth}, so it cannot be judged"
            advice = "Choose inputs inside the domain, or mend the reference."
        case "overflow":
            headline = f"{what} cannot be judged, since the true values overflow {own}"
            return CheckOverflowed("precision", f"{headline}\n  Scale the inputs down.", **fields)
        case "cast":
            headline = f"{what} agrees with {truth} only to half precision"
            advice = "The function casts to it. If that is meant, give the reference that cast too."
        case "operators":
            headline = f"{what} differs from {truth} inside torch's own {own} operators"
            advice = (
                f"It is off by {agreement.shares()[0]:.0%}, as it is when only they use {own}. "
                "They lose digits here, meet a kink, or have a fault. Call them in float32."
            )
        case _:
            headline = f"rounding hides whether {what} agrees with {truth}"
            advice = (
                f"It is off by {agreement.shares()[0]:.0%}, which {own} can explain here. "
                "Choose inputs at which less cancels or underflows."
            )
    return failure("precision", headline, advice, **fields)


def no_history(path: str) -> CheckFailed:
    return failure(
        "wrong_gradient",
        f"{path} has a gradient in the reference, but none in the function",
        "The function leaves it out, detaches it, or marks it as non-differentiable. If that is",
        "meant, detach it in the reference too.",
        output=path,
    )


def at_ties(found: Mismatch) -> CheckFailed:
    return failure(
        "kink",
        f"{_what(found)} differs from that of the reference only where inputs are tied",
        "There is no derivative at a tie, and the two share the gradient out in different ways.",
        "Choose inputs without equal values, or a reference that breaks ties as the function does.",
        **{_side(found): found.path},
    )


def other_draws(found: Mismatch) -> CheckFailed:
    return failure(
        "nondeterministic",
        f"{found.path} differs from that of the reference, and random numbers were drawn",
        "Both start from the same random state, but may use it differently. Draw the mask or the",
        "noise outside, and pass it to both.",
        output=found.path,
    )


def no_wider_version(subject: Subject, dtype: torch.dtype, refusal: Exception) -> CheckFailed:
    found = failure(
        "precision",
        f"{dtype_name(subject.dtype)} has too few digits for finite differences, "
        "and the function takes no wider dtype",
        f"In {dtype_name(dtype)} it raised {summary(refusal.__cause__ or refusal)}",
        _NEEDS_A_REFERENCE,
    )
    found.__cause__ = refusal.__cause__
    return found


def another_function(found: Mismatch, version: str) -> CheckFailed:
    return failure(
        "precision",
        f"the function is too coarse for finite differences, and {version} is another function",
        f"They differ by more than rounding in {_what(found)}. Look for a branch on the dtype.",
        _NEEDS_A_REFERENCE,
    )


def _what(found: Mismatch) -> str:
    return found.path if found.kind == "output" else f"the {found.kind} of {found.path}"


def _wrong(found: Mismatch, subject: Subject, truth: str) -> CheckFailed:
    agreement, side, shape = found.agreement, _side(found), found.agreement.truth.shape
    excess = agreement.excess()
    wrong, term = regions.wrong_elements(excess), agreement.row_term
    if term is not None:
        wrong = term.rows[..., None].expand(shape)
    index = unravel(int(excess.where(wrong, 0).argmax()), shape)
    box = regions.box_of(wrong, (agreement.actual == 0) & (agreement.truth == 0))
    drawn: list[str]
    if term is not None:
        drawn, pattern = [], _row_pattern(term)
    elif pattern := _pattern(agreement.actual, agreement.truth):
        box, drawn = tuple(slice(0, length) for length in shape), []
    else:
        drawn = regions.picture(wrong, box)
        pattern = _pattern(agreement.actual[wrong], agreement.truth[wrong], "there ")
    where = regions.named(found.path, box, shape)
    words = "" if drawn else regions.in_words(box, shape)
    headline = (
        f"wrong value of {where}" if found.kind == "output" else f"wrong {found.kind} of {where}"
    )
    error, rounding = agreement.shares(box)
    fields: dict[str, Any] = {side: found.path, f"{side}_index": index, "region": box}
    lines = [
        f"at {element(found.path, index)}: {agreement.actual[index].item():.6g}, "
        f"but {agreement.truth[index].item():.6g} in {truth}",
        f"relative error {error:.1e}, where the rounding of {truth} explains {rounding:.1e} "
        f"(reference_factor={agreement.factor:g})" * (error < inf),
    ]
    if found.entry is not None:
        line, entry_fields = _entry(found.entry, subject, truth)
        lines.append(line)
        fields |= entry_fields
    return failure(
        "wrong_output" if found.kind == "output" else "wrong_gradient",
        headline + f" ({words})" * bool(words),
        *lines,
        *drawn,
        _vector_hint(found) or (pattern and f"Hint: {pattern}"),
        **fields,
    )


def _side(found: Mismatch) -> str:
    return "input" if found.kind == "gradient" else "output"


def _entry(entry: WrongEntry, subject: Subject, truth: str) -> tuple[str, dict[str, Any]]:
    source, target = subject.inputs.place(entry.column), subject.outputs.place(entry.row)
    line = (
        f"derivative of {element(target.path, target.element)} with respect to "
        f"{element(source.path, source.element)}: {entry.actual:.6g}, "
        f"but {entry.truth:.6g} in {truth}"
    )
    return line, {
        "input": source.path,
        "input_index": source.element,
        "output": target.path,
        "output_index": target.element,
        "analytical": entry.actual,
        "numerical": entry.truth,
    }


def _vector_hint(found: Mismatch) -> str:
    vector = "grad_output" if found.kind == "gradient" else "tangent"
    if found.vector in ("sparse", "one-hot"):
        return (
            f"Hint: it is right for a dense {vector} and wrong for a {found.vector} one, so it is "
            "not linear. Look for abs, clamp, or a shortcut for zeros."
        )
    return f"Hint: it shows when only {found.vector} has a {vector}." * bool(found.vector)


def _row_pattern(term: RowTerm) -> str:
    shape = f"a multiple of {term.along}" if term.along else "a constant"
    return (
        f"the error is small, but in {int(term.rows.sum())} of {term.rows.numel()} rows it is "
        f"{shape}, which no rounding is. Look at the terms and the divisor of a sum over the row."
    )


def _pattern(actual: Tensor, truth: Tensor, where: str = "") -> str:
    if not actual[truth.isfinite()].isfinite().all():
        return where and "look for an overflow, or for the branch that a `where` does not take."
    actual, truth = actual[truth.isfinite()], truth[truth.isfinite()]
    if not actual.any():
        return "it is zero there. Is a block left out?" if where else "it is zero everywhere."
    if not truth.any():
        return f"{where}it should be zero. Is a mask missing?"
    if len(truth) < 2 and where:
        return ""
    left = _FITS * (actual - truth).norm()
    factor = float((actual * truth.conj()).sum().real / truth.norm() ** 2)
    if truth.is_complex() and (actual - truth.conj()).norm() <= left:
        return f"{where}a conjugate is missing, or there is one too many."
    if (actual - factor * truth).norm() <= min(left, _FITS * actual.norm()):
        is_negated = f"{factor:.2f}" == "-1.00"
        fault = (
            "has the wrong sign" if is_negated else f"is off by a constant factor of {factor:.4g}"
        )
        return f"{where or 'all of '}it {fault}."
    return ""
