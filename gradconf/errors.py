"""The errors of configuration and policy. `failure.py` has those of a check, which need torch."""

from collections.abc import Iterable


class ConfigError(ValueError):
    """A setting, variable, marker or file is wrong. The message names it and the remedy."""


class PolicyError(Exception):
    """A check would run with a tolerance that nobody approved."""


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is no valid `kind`, with the nearest valid name and then all of them."""
    from difflib import get_close_matches  # only needed on the way to an error

    names = sorted(valid)
    nearest = get_close_matches(str(name), names, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(names)}"
