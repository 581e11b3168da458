"""Torch's operator database as plain gradcheck calls, for the tests and the benchmarks."""

import random
import warnings
from typing import NamedTuple

import torch

import gradconf
from gradconf.function.tree import tensors_in

torch_gradcheck = torch.autograd.gradcheck  # noqa: GC001
torch_gradgradcheck = torch.autograd.gradgradcheck  # noqa: GC001
CHECKERS = {
    1: (torch_gradcheck, gradconf.gradcheck),  # noqa: GC001
    2: (torch_gradgradcheck, gradconf.gradgradcheck),  # noqa: GC001
}


class Sample(NamedTuple):
    op: object
    label: str
    func: object
    inputs: tuple

    def suits_full_mode(self, order=1):
        """Whether torch's full mode fits in about 1 GB here."""
        with warnings.catch_warnings(action="ignore"):
            outputs = tensors_in(self.func(*self.inputs), "").values()
        width, height = (sum(each.nbytes // 8 for each in side) for side in (self.inputs, outputs))
        return (width * height if order == 1 else (width + height) * width) <= 2**24


def name_of(op):
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def differentiable_ops(dtype, order=1):
    # Importing torch's test tools freezes the flags of torch.backends, and reseeds.
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return [
        op
        for op in op_db
        if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        if dtype in op.supported_dtypes("cpu") and (order == 1 or op.supports_gradgrad)
    ]


def samples_of(op, dtype, limit=None, *, widened=False):
    """An operator's samples as torch's own gradient tests call them; a seeded few, if limited.

    `widened` turns float32 samples into float64 ones at the same points.
    """
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        found = list(op.sample_inputs("cpu", dtype, requires_grad=True, small_inputs_only=True))
    numbers = range(len(found))
    if limit is not None and limit < len(found):
        numbers = sorted(random.Random(name_of(op)).sample(numbers, limit))
    calls = [Sample(op, f"{name_of(op)}[{n}]", *_as_call(op, found[n], widened)) for n in numbers]
    return [call for call in calls if call.inputs]


def _widen(leaf):
    if torch.is_tensor(leaf) and leaf.dtype == torch.float32:
        return leaf.detach().double().requires_grad_(leaf.requires_grad)
    return torch.float64 if leaf is torch.float32 else leaf


def _as_call(op, sample, widened):
    from torch.utils._pytree import tree_flatten, tree_unflatten

    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    leaves = list(map(_widen, leaves)) if widened else leaves
    slots = [n for n, leaf in enumerate(leaves) if torch.is_tensor(leaf) and leaf.requires_grad]

    def func(*tensors):
        given = dict(zip(slots, tensors, strict=True))
        filled = [given.get(n, leaf) for n, leaf in enumerate(leaves)]
        first, args, kwargs = tree_unflatten(filled, structure)
        result = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        return sample.output_process_fn_grad(result)

    return func, tuple(leaves[n] for n in slots)


def outcome(checker, sample, **options):
    """ "pass", the cause of a gradconf failure, "fail" for torch's, or the name of an error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            checker(sample.func, sample.inputs, **options)
    except gradconf.CheckFailed as error:
        return error.cause
    except gradconf.GradcheckError:
        return "fail"
    except Exception as error:
        return type(error).__name__
    return "pass"
