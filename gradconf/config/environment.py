"""The `GRADCONF_*` variables."""

import os
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gradconf.config.fields import KINDS, Layer, check_names, make_layer
from gradconf.errors import ConfigError, unknown_name

PREFIX = "GRADCONF_"
ONLY = "GRADCONF_ONLY"
TIER = "GRADCONF_TIER"
TIERS = ("fast", "slow", "all")
_SETTINGS = {PREFIX + name.upper(): name for name in KINDS}


class Environment(NamedTuple):
    layers: tuple[Layer, ...]
    only: tuple[str, ...] | None
    tier: str


def environment() -> Environment:
    """Read the variables as they are now."""
    # Going through `os.environ` decodes every name, which takes a tenth of a small check.
    names = _ours(tuple(getattr(os.environ, "_data", os.environ)))
    return _parse(*[(name.upper(), os.environ.get(name, "").strip()) for name in names])


def parse_only(text: str, source: str) -> tuple[str, ...] | None:
    """Read a selection of checks; `None` selects all."""
    names = text.lower().replace(",", " ").split()
    return None if names in ([], ["all"]) else check_names(names, source)


def parse_tier(text: str, source: str) -> str:
    tier = text.strip().lower() or "fast"
    if tier not in TIERS:
        raise ConfigError(f"{source}: {unknown_name('tier', tier, TIERS)}")
    return tier


@lru_cache(maxsize=1)
def _ours(names: tuple[str | bytes, ...]) -> list[str]:
    return [name for name in map(os.fsdecode, names) if name.upper().startswith(PREFIX)]


@lru_cache(maxsize=1)
def _parse(*variables: tuple[str, str]) -> Environment:
    given = {name: text for name, text in variables if text}
    only = parse_only(given.pop(ONLY, ""), ONLY)
    tier = parse_tier(given.pop(TIER, ""), TIER)
    # In a fixed order with prerequisites last, so that the order of exports never matters.
    names = sorted(given, key=lambda name: (name.endswith("_AD"), name))
    return Environment(tuple(_layer(name, given[name]) for name in names), only, tier)


def _layer(variable: str, text: str) -> Layer:
    if variable not in _SETTINGS:
        raise ConfigError(unknown_name("variable", variable, [*_SETTINGS, ONLY, TIER]))
    name = _SETTINGS[variable]
    value: object = text
    with suppress(ValueError):  # left as text, it is refused below with the remedy
        value = KINDS[name].parse(text)
    return make_layer({name: value}, f"the variable {variable}")
