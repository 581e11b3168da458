"""The `[tool.gradconf]` table of the nearest `pyproject.toml`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from gradconf.config.fields import KINDS, Layer, check_names, make_layer
from gradconf.config.rules import Rule, make_rule
from gradconf.config.tables import Table, read_toml
from gradconf.errors import ConfigError

_KEYS = (
    *KINDS,
    "adopt",
    "approvals",
    "audit_allow",
    "lint_comparisons",
    "broken",
    "crashes",
    "watch_allow",
)
_RULE_KEYS = {
    "broken": ("checks", "reason", "tests", "match"),
    "crashes": ("checks", "reason", "tests"),
}


class Project(NamedTuple):
    root: Path
    layers: tuple[Layer, ...] = ()  # empty without a table
    adopt: bool = False
    approvals: Path | None = None
    rules: tuple[Rule, ...] = ()
    audit_allow: tuple[str, ...] = ()
    lint_comparisons: tuple[str, ...] | None = None
    watch_allow: tuple[str, ...] = ()

    @property
    def governs(self) -> bool:
        """Whether the table has anything to say about a check."""
        sets_values = any(layer.values for layer in self.layers)
        return bool(sets_values or self.adopt or self.approvals or self.rules)

    def test_id(self, file: Path, name: str) -> str:
        """The id that patterns match: the same under every runner, from every directory."""
        return f"{Path(os.path.relpath(file, self.root)).as_posix()}::{name}"


def find_project(directory: Path, default_root: Path | None = None) -> Project:
    for root in (directory, *directory.parents):
        if (root / "pyproject.toml").is_file():
            return _load(root / "pyproject.toml")
    return Project(default_root or directory)


def _load(path: Path) -> Project:
    document = read_toml(path)
    _refuse_misspelt_table(document, path)
    tools = document.get("tool")
    if not isinstance(tools, dict) or "gradconf" not in tools:
        return Project(path.parent)
    table = Table(tools["gradconf"], f"[tool.gradconf] in {path}", _KEYS)
    given = table.values
    return Project(
        root=path.parent,
        layers=(make_layer(table.pick(KINDS), table.source),),
        adopt=table.flag("adopt"),
        approvals=path.parent / table.text("approvals") if "approvals" in given else None,
        rules=tuple(
            _rule(kind, entry)
            for kind, keys in _RULE_KEYS.items()
            for entry in table.tables(kind, keys)
        ),
        audit_allow=table.texts("audit_allow"),
        lint_comparisons=table.texts("lint_comparisons") if "lint_comparisons" in given else None,
        watch_allow=tuple(_accepted(each, table.source) for each in table.texts("watch_allow")),
    )


def _refuse_misspelt_table(document: dict[str, Any], path: Path) -> None:
    """Read as another tool's table, it would turn every check off in silence."""
    nested = [
        (outer, inner)
        for outer, table in document.items()
        if outer.lower() in ("tool", "tools") and isinstance(table, dict)
        for inner in table
    ]
    for keys in (*nested, *zip(document)):
        if re.sub("[-_ ]", "", keys[-1].lower()) == "gradconf" and keys != ("tool", "gradconf"):
            raise ConfigError(f"{path}: [{'.'.join(keys)}] is not read. Write [tool.gradconf]")


def _accepted(entry: str, source: str) -> str:
    """`Name` or `Name:check`. The name of a `custom_op` holds two colons of its own."""
    if found := re.fullmatch(r"(.*[^:]):([^:]*)", entry):
        (check,) = check_names([found[2].strip().lower()], f"{source}, watch_allow")
        return f"{found[1].strip()}:{check}"
    return entry


def _rule(kind: str, entry: Table) -> Rule:
    checks = [name.lower() for name in entry.texts("checks")]
    match = entry.values.get("match")
    return make_rule(kind, checks, entry.text("reason"), match, entry.source, entry.texts("tests"))
