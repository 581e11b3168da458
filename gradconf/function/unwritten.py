"""Finding results that depend on memory which was allocated and never written."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradconf.failure import element
from gradconf.function.attempts import attempt
from gradconf.function.dispatch import DispatchMode
from gradconf.function.repeats import distances, finite_size, rounding_share
from gradconf.function.space import is_strided
from gradconf.function.subject import Subject

ADVICE = "Write every element, or allocate with torch.zeros."
_ALLOCATORS = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_REPEATS = 3  # of each kind of run, so that a function which tosses coins is seldom taken for one

Vectors = Sequence[Tensor]  # the outputs, and then the gradient if there are weights


class Unwritten(NamedTuple):
    """The first element that depends on unwritten memory."""

    is_gradient: bool
    path: str
    element: tuple[int, ...]
    total: int  # of such elements

    def __str__(self) -> str:
        name = "the gradient of " * self.is_gradient + element(self.path, self.element)
        more = f" (and {self.total - 1} more)" * (self.total > 1)
        return f"{name}{more} depends on memory that was never written"


def find_unwritten(
    subject: Subject, weights: Tensor | None, usual: Vectors | None = None
) -> Unwritten | Exception | None:
    """Compare a run in which new memory holds NaN with one in which it holds zeros.

    `weights` are the `grad_output`, or `None` for forward alone. A result that is the `usual`
    one ends the search. An error is returned if only the run with NaN raises it.
    """
    __tracebackhide__ = True
    poisoned, is_usual = partial(_poisoned, subject, weights), partial(_is_usual, subject)
    first = attempt(poisoned)
    if usual and not isinstance(first, Exception) and all(map(is_usual, first, usual)):
        return None
    clean = attempt(_zeroed, subject, weights)
    if isinstance(clean, Exception):
        return None
    if isinstance(first, Exception):
        return first
    for side, (space, vector) in enumerate(zip((subject.outputs, subject.inputs), first)):  # noqa: B905
        positions = _differing(subject, clean[side], vector).nonzero()
        if len(positions):
            # Zeros do not reach the inside of a kernel, so a NaN need not be confirmed by them.
            is_nan = bool(vector[positions[0]].isnan())
            if _repeats(subject, poisoned, first) and (
                is_nan or _repeats(subject, partial(_zeroed, subject, weights), clean)
            ):
                place = space.place(int(positions[0]))
                return Unwritten(bool(side), place.path, place.element, len(positions))
    return None


def _differing(subject: Subject, first: Tensor, second: Tensor) -> Tensor:
    return distances(first, second) > rounding_share(subject.dtype) * finite_size(first)


def _is_usual(subject: Subject, poisoned: Tensor, usual: Tensor) -> bool:
    """Up to rounding, since deterministic mode may also choose another order of operations."""
    if torch.equal(poisoned, usual):
        return True
    return bool(poisoned.isfinite().all()) and not _differing(subject, usual, poisoned).any()


def _repeats(subject: Subject, run: Callable[[], Vectors], first: Vectors) -> bool:
    for _ in range(_REPEATS):
        again = attempt(run)
        if isinstance(again, Exception) or any(
            _differing(subject, *pair).any() for pair in zip(first, again, strict=True)
        ):
            return False
    return True


def _poisoned(subject: Subject, weights: Tensor | None) -> Vectors:
    __tracebackhide__ = True
    with filling():
        return _run(subject, weights)


def _zeroed(subject: Subject, weights: Tensor | None) -> Vectors:
    with filling(fill=False), _Zeroing():
        return _run(subject, weights)


def _run(subject: Subject, weights: Tensor | None) -> Vectors:
    __tracebackhide__ = True
    tensors = subject.binding.tensors
    results = subject.run(tensors)
    if change := subject.change_of_form(results):
        raise ValueError(change)
    value = subject.outputs.flatten(results)
    if weights is None:
        return (value,)
    return value, subject.gradient_at(tensors, results, subject.outputs.split(weights.clone()))


@contextmanager
def filling(*, fill: bool = True) -> Iterator[None]:
    """In its deterministic mode torch can fill all new memory, in C++ too, with NaN."""
    # `torch.use_deterministic_algorithms` would import the compiler, which takes seconds.
    set_mode = torch._C._set_deterministic_algorithms
    set_fill = torch._C._set_deterministic_fill_uninitialized_memory
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch._C._get_deterministic_fill_uninitialized_memory()
    with warnings.catch_warnings(action="ignore"):  # of kernels that have no deterministic form
        try:
            set_mode(True, warn_only=True)
            set_fill(fill)
            yield
        finally:
            set_mode(mode, warn_only=warn_only)
            set_fill(filled)


class _Zeroing(DispatchMode):
    """Memory as it comes may hold NaN already, left there by the other run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_new = func.namespace == "aten" and func.overloadpacket.__name__ in _ALLOCATORS
        return result.zero_() if is_new and is_strided(result) else result
