"""`gradcheck` and `gradgradcheck`: torch's signatures, with defaults from the scope."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter, signature
from math import prod
from typing import Any

from gradconf.call import Request
from gradconf.checks import FIRST_ORDER_ONLY
from gradconf.config.caller import caller
from gradconf.config.fields import FLAG, KINDS, Layer, contradiction, make_layer
from gradconf.function.gradient_binding import GradientBinding
from gradconf.runner import verdict


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool | None = None,
    nondet_tol: float | None = None,
    check_undefined_grad: bool | None = None,
    check_grad_dtypes: bool | None = None,
    check_batched_grad: bool | None = None,
    check_batched_forward_grad: bool | None = None,
    check_forward_ad: bool | None = None,
    check_backward_ad: bool | None = None,
    fast_mode: bool | None = None,
    masked: bool | None = None,
    **settings: bool | int | str | None,
) -> bool:
    """Check the derivatives of `func(*inputs, **kwargs)` against finite differences.

    With `reference`, a function of the same arguments, its outputs and derivatives are the truth.
    An option left at `None` comes from the scope. Every other setting is a keyword too, such as
    `check_noncontiguous=True`. Raises `CheckFailed`, or returns `False` if asked not to raise.
    """
    given = dict(locals())
    __tracebackhide__ = True
    request, arguments = requested(func, inputs, _as_keywords(given), caller("gradcheck"))
    return verdict(request, arguments, (), _raises(raise_exception))


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gen_non_contig_grad_outputs: bool | None = None,
    raise_exception: bool | None = None,
    nondet_tol: float | None = None,
    check_undefined_grad: bool | None = None,
    check_grad_dtypes: bool | None = None,
    check_batched_grad: bool | None = None,
    check_fwd_over_rev: bool | None = None,
    check_rev_over_rev: bool | None = None,
    fast_mode: bool | None = None,
    masked: bool | None = None,
    **settings: bool | int | str | None,
) -> bool:
    """Check the derivatives of the backward pass of `func`, as `gradcheck` does those of `func`.

    It never compares the backward pass with the function: use `gradcheck` as well.
    """
    given = dict(locals())
    __tracebackhide__ = True
    source = caller("gradgradcheck")
    request, arguments = requested(func, inputs, _as_keywords(given), source)
    if check_undefined_grad and arguments.values.get("check_backward_ad") is False:
        raise contradiction(source, "check_undefined_grad", "check_rev_over_rev")
    with_gaps = bool(gen_non_contig_grad_outputs)
    bind = partial(GradientBinding, grad_outputs=grad_outputs, with_gaps=with_gaps)
    request = request._replace(bind=bind)
    return verdict(request, arguments, FIRST_ORDER_ONLY, _raises(raise_exception))


def requested(
    func: Callable[..., Any], inputs: Any, keywords: Mapping[str, Any], source: str
) -> tuple[Request, Layer]:
    """What a shim's `keywords` ask for. `source` names the call in errors about them."""
    __tracebackhide__ = True
    reference = keywords.get("reference")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference must be a function of func's arguments: {reference!r:.80}")
    request = Request(func, inputs, _kwargs_of_func(keywords.get("kwargs")), reference=reference)
    given = {
        name: _plain(name, each) for name, each in keywords.items() if name not in _NO_SETTINGS
    }
    return request, make_layer(given, source)


_NO_SETTINGS = ("kwargs", "reference", "raise_exception")
_OF_THE_CALL = ("func", "inputs", "grad_outputs", "gen_non_contig_grad_outputs", "settings")
_RENAMED = {"check_fwd_over_rev": "check_forward_ad", "check_rev_over_rev": "check_backward_ad"}


def _as_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A shim's arguments, as `report` would get them."""
    named = {
        _RENAMED.get(name, name): value
        for name, value in arguments.items()
        if value is not None and name not in _OF_THE_CALL
    }
    return {**arguments["settings"], **named}


def _plain(name: str, value: Any) -> Any:
    """Torch takes a NumPy scalar or a tensor for a number, and a number for a flag."""
    if hasattr(value, "item") and prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return bool(value) if isinstance(value, int) and KINDS.get(name) is FLAG else value


def _kwargs_of_func(kwargs: object) -> Mapping[str, Any]:
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError(f"kwargs must map the names of func's arguments to values: {kwargs!r:.80}")
    return kwargs


def _raises(raise_exception: bool | None) -> bool:
    return raise_exception is None or bool(raise_exception)


def _spell_out_settings(shim: Callable[..., bool]) -> None:
    """Show each declared setting in the shim's signature, for `help` and for editors."""
    *named, _ = (written := signature(shim)).parameters.values()
    taken = {_RENAMED.get(each.name, each.name) for each in named}
    more = [Parameter(n, Parameter.KEYWORD_ONLY, default=None) for n in KINDS if n not in taken]
    vars(shim)["__signature__"] = written.replace(parameters=named + more)


_spell_out_settings(gradcheck)
_spell_out_settings(gradgradcheck)
