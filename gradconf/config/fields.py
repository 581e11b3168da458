"""Every setting, declared once, and how layers of changes resolve to one `Settings`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

from gradconf.errors import ConfigError, unknown_name

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True)
_WORDS |= dict.fromkeys(("0", "false", "no", "off"), False)


class Kind(NamedTuple):
    """The values that a setting takes, and how to read one from a variable."""

    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any]
    parse: Callable[[str], Any]


def _is_number(value: object, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


FLAG = Kind(
    "true or false (in a variable also 1/0, yes/no, on/off)",
    lambda value: isinstance(value, bool),
    bool,
    lambda text: _WORDS.get(text.lower(), text),
)
TOLERANCE = Kind("a number, zero or more", lambda v: _is_number(v) and v >= 0, float, float)
STEP = Kind("a finite number above zero", lambda v: _is_number(v) and 0 < v < inf, float, float)
NAME = Kind("a name", lambda v: isinstance(v, str) and bool(v.strip()), str.strip, str.lower)
COUNT = Kind("a whole number, zero or more", lambda v: _is_number(v, Integral) and v >= 0, int, int)


def _setting(kind: Kind, default: object) -> Any:
    return field(default=default, metadata={"kind": kind, "strict": default})


def _check(
    *, default: bool = False, strict: bool = False, needs: str | None = None, backward: bool = False
) -> Any:
    """`needs` names a check that must be on too. `backward`: any backward will do, right or not."""
    needs = "backward_ad" if backward else needs
    metadata = {"kind": FLAG, "strict": strict, "needs": needs, "stands_alone": backward}
    return field(default=default, metadata=metadata)


class Layer(NamedTuple):
    """Validated changes from one source."""

    values: Mapping[str, Any]
    source: str


@dataclass(frozen=True)
class Settings:
    """The values in force. Checks run in the order of their declarations."""

    # First, since a backward that overwrites tensors would confuse every other check.
    check_mutation: bool = _check(strict=True, backward=True)
    # Before backward_ad, to which these faults look like noise or like an error of torch's.
    check_uninitialized: bool = _check(strict=True, backward=True)
    check_interleaving: bool = _check(strict=True, backward=True)
    check_backward_ad: bool = _check(default=True, strict=True)
    # After backward_ad, so that it only speaks of graphs whose first backward is right.
    check_retain_graph: bool = _check(default=True, strict=True, backward=True)
    check_forward_ad: bool = _check(strict=True)
    check_parameters: bool = _check(strict=True)
    check_undefined_grad: bool = _check(default=True, strict=True)
    check_grad_dtypes: bool = _check(strict=True)
    check_batched_grad: bool = _check(strict=True, needs="backward_ad")  # as in torch
    check_batched_forward_grad: bool = _check(needs="forward_ad")
    check_noncontiguous: bool = _check(strict=True, backward=True)
    check_partial_grads: bool = _check(strict=True, backward=True)
    check_linearity: bool = _check(strict=True, backward=True)
    check_saved_tensors: bool = _check(strict=True, backward=True)
    check_nonzero_grad: bool = _check(strict=True)
    check_second_order: bool = _check(needs="backward_ad")
    check_shapes: bool = _check(needs="backward_ad")
    check_special_values: bool = _check(needs="backward_ad")
    check_autocast: bool = _check(backward=True)
    check_func: bool = _check(backward=True)
    check_compile: bool = _check(backward=True)

    strict: bool = _setting(FLAG, False)
    fast_mode: bool = _setting(FLAG, False)
    eps: float = _setting(STEP, 1e-6)
    atol: float = _setting(TOLERANCE, 1e-5)
    rtol: float = _setting(TOLERANCE, 1e-3)
    nondet_tol: float = _setting(TOLERANCE, 0.0)
    reference_factor: float = _setting(TOLERANCE, 3.0)
    masked: bool = _setting(FLAG, False)
    use_probes: bool = _setting(FLAG, True)
    max_jacobian_entries: int = _setting(COUNT, 2**26)
    max_passes: int = _setting(COUNT, 2**16)
    compile_backend: str = _setting(NAME, "aot_eager")

    layers: tuple[Layer, ...] = field(default=(), repr=False, compare=False)

    @property
    def checks(self) -> list[str]:
        """The names of the checks that are on."""
        values = vars(self)
        return [name for name, setting in CHECKS.items() if values[setting]]

    def changes(self) -> dict[str, Any]:
        """The values that someone set; `settings(**changes)` recreates them in another process."""
        return {name: getattr(self, name) for layer in self.layers for name in layer.values}

    def source(self, name: str) -> str:
        """Say where the value of a setting came from."""
        if name not in KINDS:
            raise ConfigError(unknown_name("setting", name, KINDS))
        rank = _rank(self.layers, name)
        if rank >= 0:
            return self.layers[rank].source
        if self.strict and _STRICT[name] != DEFAULTS[name]:
            return f"strict=True, from {self.source('strict')}"
        return "the default"


_DECLARED = {each.name: each for each in fields(Settings) if each.metadata}
_STRICT = {name: each.metadata["strict"] for name, each in _DECLARED.items()}
DEFAULTS: dict[str, Any] = {name: each.default for name, each in _DECLARED.items()}
KINDS: dict[str, Kind] = {name: each.metadata["kind"] for name, each in _DECLARED.items()}
CHECKS = {name.removeprefix("check_"): name for name in _DECLARED if name.startswith("check_")}
NEEDS: dict[str, str] = {
    name: needs for name, key in CHECKS.items() if (needs := _DECLARED[key].metadata["needs"])
}
_PREREQUISITES = [(CHECKS[name], CHECKS[needs]) for name, needs in NEEDS.items()]
# These yield to a later check_backward_ad=False, since that may mean that there is no backward.
_STANDING_ALONE = frozenset(k for k in CHECKS.values() if _DECLARED[k].metadata["stands_alone"])
TOLERANCES = ("eps", "atol", "rtol", "nondet_tol", "reference_factor")


def make_layer(changes: Mapping[str, object], source: str) -> Layer:
    """Validate `changes`. `None` means no change."""
    values = {}
    for name, value in changes.items():
        kind = KINDS.get(name)
        if kind is None:
            raise ConfigError(f"{source}: {unknown_name('setting', name, KINDS)}")
        if value is None:
            continue
        if not kind.accepts(value):
            raise ConfigError(f"{source}: {name}={value!r} is not valid. Use {kind.expected}")
        values[name] = kind.convert(value)
    for dependent, prerequisite in _PREREQUISITES if len(values) > 1 else ():
        clash = values.get(dependent) and values.get(prerequisite) is False
        if clash and dependent not in _STANDING_ALONE:
            raise contradiction(source, dependent, prerequisite)
    return Layer(values, source)


def contradiction(source: str, dependent: str, prerequisite: str) -> ConfigError:
    return ConfigError(
        f"{source}: {dependent}=True needs {prerequisite}, "
        "which is set to False in the same place. Remove one of the two"
    )


def check_names(names: Iterable[object], source: str) -> tuple[str, ...]:
    """Validate the names of one or more checks."""
    valid = []
    for name in names:
        if not isinstance(name, str) or name not in CHECKS:
            raise ConfigError(f"{source}: {unknown_name('check', name, CHECKS)}")
        valid.append(name)
    if not valid:
        raise ConfigError(f"{source}: name at least one check of: {', '.join(CHECKS)}")
    return tuple(valid)


def resolve(layers: tuple[Layer, ...]) -> Settings:
    """Merge layers, lowest first."""
    changes: dict[str, Any] = {}
    for layer in layers:
        changes.update(layer.values)
    # Filled directly: the generated __init__ of a frozen class would triple the cost of a scope.
    resolved = object.__new__(Settings)
    values = resolved.__dict__
    values.update(_STRICT if changes.get("strict") else DEFAULTS)
    values.update(changes)
    values["layers"] = layers
    for dependent, prerequisite in _PREREQUISITES:
        is_unmet = values[dependent] and not values[prerequisite]
        if is_unmet and (yielded := _reconcile(layers, dependent, prerequisite)):
            return resolve((*layers, yielded))
    return resolved


def with_a_mode(settings: Settings) -> Settings:
    """Turning reverse mode off asks for forward mode, unless a check of the backward was named."""
    if settings.check_backward_ad or settings.check_forward_ad:
        return settings
    if any(getattr(settings, name) for name in _STANDING_ALONE):
        return settings
    source = f"check_backward_ad=False, from {settings.source('check_backward_ad')}"
    if "check_forward_ad" in settings.changes():
        raise ConfigError(
            f"no mode is left to check: {source}; check_forward_ad=False, from "
            f"{settings.source('check_forward_ad')}. Turn one of the two on"
        )
    return resolve((*settings.layers, Layer({"check_forward_ad": True}, source)))


def _reconcile(layers: tuple[Layer, ...], dependent: str, prerequisite: str) -> Layer | None:
    """Let the value from the lower layer yield to the other, unless both can stand."""
    wanted, refused = _rank(layers, dependent), _rank(layers, prerequisite)
    if wanted >= refused and dependent in _STANDING_ALONE:
        return None
    if wanted > refused:
        return Layer({prerequisite: True}, f"{dependent}=True, from {layers[wanted].source}")
    return Layer({dependent: False}, f"{prerequisite}=False, from {layers[refused].source}")


def _rank(layers: tuple[Layer, ...], name: str) -> int:
    return max((rank for rank, layer in enumerate(layers) if name in layer.values), default=-1)
