"""Whether a function and its reference only break ties between equal inputs in different ways.

All valid subgradients at a tie agree along every direction that keeps the tied inputs equal.
"""

import torch
from torch import Tensor

from gradconf.function.modes import Mode
from gradconf.function.smoothness import is_smooth
from gradconf.function.subject import Subject
from gradconf.function.twin import Twin
from gradconf.jacobian.products import Product, Tensors, flat
from gradconf.oracles.rounding import grade_of

_ROUNDINGS = 4  # of an element: a smaller difference is not counted
_LEFT = 0.05  # of the difference, with the ties kept: room for the rounding of half precision


def differ_only_at_ties(subject: Subject, twin: Twin, mode: Mode, columns: range) -> bool:
    __tracebackhide__ = True
    product, chosen = Product(subject, mode, columns), slice(columns.start, columns.stop)
    point = subject.point[chosen]
    sizes, groups = point.abs().unique(return_inverse=True)  # x ties with -x under `abs`
    if len(sizes) == len(point):
        return False
    signs, rounding = torch.where(point < 0, -1, 1), _ROUNDINGS * grade_of(subject.dtype).relative

    def difference(vector: Tensors, found: Tensors) -> Tensor:
        actual, truth = flat(found), flat(product.of(twin, vector))
        return (actual - truth).masked_fill_(actual.isclose(truth, rounding, 0, True), 0)

    vector, actual = product.first()
    whole = difference(vector, actual)
    if product.kind == "gradient":
        left = torch.zeros_like(sizes).index_add_(0, groups, signs * whole)
    else:
        tied = subject.inputs.flatten(vector)
        tied[chosen] = signs * tied[chosen][groups]
        vector = subject.inputs.split(tied)
        left = difference(vector, product.actual(vector))
    # A smooth function's errors may cancel too, as those of a softmax of equal inputs do.
    return bool(left.norm() < _LEFT * whole.norm()) and not is_smooth(twin.subject)
