"""Reading TOML tables that users write, with errors that name the place."""

import re
import tomllib
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

from gradconf.errors import ConfigError, unknown_name

_parse_toml = lru_cache(maxsize=8)(tomllib.loads)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return _parse_toml(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: cannot be read as UTF-8 TOML: {error}") from None


class Table:
    """A TOML table whose keys are all known."""

    def __init__(self, values: object, source: str, keys: Collection[str]) -> None:
        if not isinstance(values, dict):
            raise ConfigError(f"{source}: expected a table, not {values!r}")
        for key in values:
            if key not in keys:
                raise ConfigError(f"{source}: {unknown_name('key', key, keys)}")
        self.values: dict[str, Any] = values
        self.source = source

    def pick(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in keys}

    def flag(self, key: str) -> bool:
        value = self.values.get(key, False)
        if not isinstance(value, bool):
            raise self._invalid(key, "true or false")
        return value

    def text(self, key: str) -> str:
        value = self.values.get(key)
        if not isinstance(value, str) or not value.strip():
            raise self._invalid(key, "a string that is not empty")
        return value.strip()

    def texts(self, key: str) -> tuple[str, ...]:
        """A list of strings; one string stands for a list of one."""
        value = self.values.get(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) and item.strip() for item in items):
            raise self._invalid(key, "a list of strings that are not empty")
        return tuple(item.strip() for item in items)

    def tables(self, key: str, keys: Collection[str]) -> list["Table"]:
        value = self.values.get(key, [])
        if not isinstance(value, list):
            raise self._invalid(key, "an array of tables, written with double brackets")
        return [
            Table(item, f"{self.source}, {key} entry {number}", keys)
            for number, item in enumerate(value, 1)
        ]

    def _invalid(self, key: str, expected: str) -> ConfigError:
        found = f"{key}={self.values[key]!r} is not valid" if key in self.values else f"no {key}"
        return ConfigError(f"{self.source}: {found}. Set {key} to {expected}")


def toml_string(text: str) -> str:
    """Quote any text for pasting into a TOML file."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub("[\x00-\x1f\x7f]", lambda found: f"\\u{ord(found[0]):04x}", escaped) + '"'
