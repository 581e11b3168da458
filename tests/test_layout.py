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
    texts = (path.read_text(encoding="utf-8") for path in (PACKAGE / part).rglob("*.py"))
    found = re.findall(r"^ *(?:from|import) gradconf\.(\w+)", "".join(texts), re.MULTILINE)
    return set(found) - {part}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_those_above_it(part):
    assert imported_by(part) <= MAY_IMPORT[part]


def test_the_runners_and_the_commands_do_not_import_each_other():
    assert "cli" not in imported_by("testing") and "testing" not in imported_by("cli")
