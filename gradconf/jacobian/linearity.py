"""A Jacobian says all about a mode only if that is linear in the vector that it is given."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor

from gradconf.function.draws import spot
from gradconf.function.space import largest
from gradconf.jacobian.modes import Jacobian
from gradconf.jacobian.sizes import Sizes
from gradconf.jacobian.tolerance import FAINT
from gradconf.jacobian.verdict import Nonlinearity, Shown, Verdict

# Multiples of the golden ratio pick 38% of the positions, which kernels call sparse. They include
# the last, leave no gap longer than two, and keep in step with no length of a row.
_GOLDEN = (3 - sqrt(5)) / 2
_NUDGE = 2**-12  # of a vector: it changes every rounding, and little of a clipped result
_SUMS = 16  # spacings by which the same terms differ when they are added up in another order


def try_in_pieces(jacobian: Jacobian, sizes: Sizes, columns: range) -> Verdict | None:
    """Dense probes never reach code that treats zeros, signs or absent outputs specially.

    So put a dense vector together from a one-hot piece, a negated sparse one, and the rest.
    """
    __tracebackhide__ = True
    vector, whole = jacobian.sample(columns)
    span, space = jacobian.span(columns), jacobian.source
    position = spot(span)
    one_hot, weight = space.unit(position), 2 * float(vector[position])
    rest = torch.sub(vector, one_hot, alpha=weight)
    shares = [jacobian.apply(one_hot).mul_(weight)]
    if len(span) > 2:
        from_the_end = torch.arange(
            span.stop - 1, span.stop - 1 - space.size, -1, device=vector.device
        ).to(vector)
        chosen = from_the_end.mul_(_GOLDEN).frac_() < _GOLDEN
        rest = rest - (sparse := rest * chosen)
        shares.append(jacobian.apply(sparse.neg_()).neg_())
    apart = (share for _, share in jacobian.apply_apart(rest))
    shares.append(sum(apart, start=next(apart)))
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
    excess -= _SUMS * jacobian.differences.precision.roundoff * largest(terms)
    if not (excess > 0).any():
        return None
    excess -= sizes.loosest_atol() * sqrt(count)
    # Where large terms cancel, a product's rounding is unrelated to its size. So measure it.
    nudge = 1 + max(_NUDGE, 2 * jacobian.differences.precision.roundoff)
    again = jacobian.apply(vector * nudge).div_(nudge).narrow(0, start, len(whole))
    excess -= _SUMS * largest(again.sub_(whole).nan_to_num_(0, 0, 0))
    worst = int(excess.argmax())
    if not excess[worst] > 0:
        return None
    found = Nonlinearity(start + worst, float(whole[worst]), float(summed[worst]), split)
    return Verdict(Shown.NONLINEAR, found)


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
