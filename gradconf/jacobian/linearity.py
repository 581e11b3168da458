"""A Jacobian says all about a mode only if that is linear in the vector that it is given."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import sqrt

import torch
from torch import Tensor

from gradconf.function.draws import spot
from gradconf.function.space import largest
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import FAINT, REORDERED
from gradconf.jacobian.verdict import Nonlinearity, Shown, Verdict

# A kernel's path for sparse vectors may begin at a tenth. Multiples of this share pick the last
# position and leave no long gap, and repeat only after a prime that is no length of a row.
_SPARSE, _PERIOD = 1 / (11 + (1 + sqrt(5)) / 2), 4093
_LEFT_BEHIND = -0.25  # by the one-hot piece, so that even a lone loss meets both signs
_NUDGES = 4  # one in sixteen leaves the rounding of a lone product almost as it was
_NUDGE = 2**-14  # of a vector: it changes every rounding, and little of a clipped result


def assembled(jacobian: Jacobian, columns: range, vector: Tensor) -> Tensor:
    """The mode's product with a vector, added up from the products with its pieces."""
    __tracebackhide__ = True
    _, pieces = _in_pieces(jacobian, columns, vector)
    factor, total = next(pieces)
    total *= factor
    for factor, share in pieces:
        total.add_(share, alpha=factor)
    return total


def try_in_pieces(jacobian: Jacobian, sizes: Sizes, columns: range) -> Verdict | None:
    """Compare a product with the same one from pieces, where no probe has confirmed that."""
    __tracebackhide__ = True
    vector, whole = jacobian.sample(columns)
    span = jacobian.span(columns)
    rest, pieces = _in_pieces(jacobian, columns, vector)
    shares = [share * factor for factor, share in pieces]
    found = disagreement(
        jacobian, sizes, vector, whole, shares, len(span), "sparse and negated pieces"
    )
    if found is None or len(jacobian.subject.outputs.parts) == 1:
        return found
    return _blame_an_output(jacobian, sizes, rest) or found


def disagreement(
    jacobian: Jacobian,
    sizes: Sizes,
    vector: Tensor,
    whole: Tensor,
    shares: Sequence[Tensor],
    count: int,
    split: str,
    start: int = 0,
) -> Verdict | None:
    """Compare a product with the sum of its shares. It adds up `count` entries in each position."""
    summed = sum(shares[1:], start=shares[0])
    size, difference = largest(whole), (whole - summed).abs_()
    if not largest(difference) > FAINT * min(1, size):  # a NaN is for the probes to report
        return None
    terms = sum((each.abs() for each in shares), start=whole.abs())
    excess = difference - sizes.tolerance.rtol * (terms + terms.square().mean().sqrt())
    excess -= REORDERED * jacobian.differences.precision.roundoff * largest(terms)
    if not (excess > 0).any():
        return None
    excess -= sizes.loosest_atol() * sqrt(count)
    # Where large terms cancel, a product's rounding is unrelated to its size. So measure it.
    noise = 0.0
    for times in range(1, _NUDGES + 1):
        nudge = 1 + times * max(_NUDGE, 2 * jacobian.differences.precision.roundoff)
        again = jacobian.apply(vector * nudge).div_(nudge).narrow(0, start, len(whole))
        noise = max(noise, largest(again.sub_(whole).nan_to_num_(0, 0, 0)))
    excess -= REORDERED * noise
    worst = int(excess.argmax())
    if not excess[worst] > 0:
        return None
    found = Nonlinearity(start + worst, float(whole[worst]), float(summed[worst]), split)
    return Verdict(Shown.NONLINEAR, found)


def _in_pieces(
    jacobian: Jacobian, columns: range, vector: Tensor
) -> tuple[Tensor, Iterator[tuple[float, Tensor]]]:
    """Dense vectors never reach code that treats zeros, signs or absent outputs specially.

    So take a one-hot piece and a sparse negative one out of this one. Returns the rest, and the
    products with the rest and with each piece, beside the factors with which they add up.
    Each product but the first lasts only until the next.
    """
    span, space, rest = jacobian.span(columns), jacobian.source, vector.clone()
    taken = rest[position := spot(span)]
    pieces = [(float(taken) - _LEFT_BEHIND, space.unit(position))]
    taken.fill_(_LEFT_BEHIND)
    if len(span) > 2:
        pieces.append((1, sparse := sparse_piece(rest, span)))
        rest -= sparse
    rest /= 2  # values beyond one are for the `linearity` check

    def products() -> Iterator[tuple[float, Tensor]]:
        __tracebackhide__ = True
        apart = jacobian.apply_apart(rest)
        _, total = next(apart)
        for _, share in apart:
            total += share
        yield 2, total
        for factor, piece in pieces:
            yield factor, jacobian.apply_once(piece)

    return rest, products()


def sparse_piece(vector: Tensor, span: range) -> Tensor:
    """A few of its magnitudes, all negated, and zeros."""
    size, start = len(vector), -span.stop % _PERIOD
    signs = _sparse_signs(vector.device, vector.dtype)[start : start + min(size, _PERIOD)]
    return vector.abs().mul_(signs if size <= _PERIOD else signs.repeat(size // _PERIOD + 1)[:size])


@cache
def _sparse_signs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Two periods of -1 at the positions that are picked, and 0 at the others."""
    from_the_end = torch.arange(_PERIOD - 1, -1, -1, dtype=torch.float64, device="cpu")
    return (from_the_end.mul_(_SPARSE).frac_() < _SPARSE).to(dtype).neg_().repeat(2).to(device)


def _blame_an_output(jacobian: Jacobian, sizes: Sizes, vector: Tensor) -> Verdict | None:
    """The output whose share changes when the others get zeros in place of nothing."""
    __tracebackhide__ = True
    for output, share in jacobian.apply_apart(vector):
        if output is not None:
            part, alone = jacobian.source.parts[output], torch.zeros_like(vector)
            alone[part.start : part.stop] = vector[part.start : part.stop]
            found = disagreement(
                jacobian, sizes, alone, jacobian.apply(alone), [share], part.size, ""
            )
            if found is not None and isinstance(found.detail, Nonlinearity):
                return found._replace(detail=found.detail._replace(output=output))
    return None
