"""Imports run one way."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "gradconf"
MAY_IMPORT = {
    "config": {"errors"},
    "scopes": {"errors", "config"},
    "policy": {"errors", "config", "scopes", "wording"},
    "survey": {"errors", "config", "policy", "wording"},
}


def imported_by(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    texts = (path.read_text(encoding="utf-8") for path in files)
    found = re.findall(r"^ *(?:from|import) gradconf\.(\w+)", "".join(texts), re.MULTILINE)
    return set(found) - {part}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_those_above_it(part):
    assert imported_by(part) <= MAY_IMPORT[part]


def test_the_manual_names_every_part_after_those_that_it_imports():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    order = re.findall(r"`(\w+)(?:/|\.py)`", " ".join(cells))
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix in ("", ".py")}
    assert set(order) == {part for part in parts if not part.startswith("__")}
    for position, part in enumerate(order):
        assert imported_by(part) <= set(order[:position]), part


def test_the_runners_and_the_commands_do_not_import_each_other():
    assert "cli" not in imported_by("testing") and "testing" not in imported_by("cli")
