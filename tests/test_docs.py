"""The manual is complete, its links resolve, and its examples do what it shows."""

import re
import runpy
import tomllib
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import get_args

import pytest

import gradconf
from gradconf.config.fields import CHECKS, KINDS
from gradconf.config.project import find_project
from gradconf.failure import Cause
from gradconf.policy.approvals import load_policy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True, scope="module")
def _dynamo_is_loaded():
    """Examples load it on the way, pytester would unload it, and it cannot be imported twice."""
    import_module("torch._dynamo")


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def first_column(page):
    """The names in code font with which the rows of a page's tables start."""
    cells = re.findall(r"^\| (.*?) \|", prose(ROOT / "docs" / page), re.MULTILINE)
    return re.findall(r"`(\w+)[^`]*`", " ".join(cells))


def pages_with(text):
    found = [page for page in PAGES if text in page.read_text(encoding="utf-8")]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def wording(message):
    """Without numbers, which vary by platform, and without torch's own sentences."""
    return re.sub(r"-?\d[\d.e+-]*|(?<=Error: ).*", "#", message.strip())


@pages_with("```python")
def test_python_examples(page, pytester):
    names, passing = {}, []
    for code, message in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        program = compile(code, "example.py", "exec")
        if message:
            with pytest.raises((RuntimeError, AssertionError)) as caught:
                exec(program, names)
            assert wording(str(caught.value)) == wording(message)
        else:
            exec(program, names)
            passing.append(code)
    if "def test_" in (module := "\n".join(passing)):
        pytester.makepyfile(test_example=module)
        assert pytester.runpytest().ret == pytest.ExitCode.OK


@pages_with("```toml")
def test_toml_examples(page, write):
    for text in re.findall(r"```toml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        path = write("pyproject.toml", text)
        if "approvers" in tomllib.loads(text):
            assert load_policy(path).approvals
        else:
            assert bool(find_project(path.parent).layers) == ("[tool.gradconf]" in text)


def test_the_readme_shows_what_the_example_prints(capsys):
    runpy.run_path(str(ROOT / "docs/examples/softplus.py"))
    assert f"```text\n{capsys.readouterr().out}```" in PAGES[0].read_text(encoding="utf-8")


def test_every_setting_and_check_is_documented():
    settings, checks = ((ROOT / "docs" / name).read_text() for name in ("settings.md", "checks.md"))
    assert [name for name in CHECKS if f"`{name}`" not in checks] == []
    assert [name for name in KINDS.keys() - CHECKS.values() if f"`{name}`" not in settings] == []


def test_every_cause_has_a_section():
    assert set(get_args(Cause)) - anchors(ROOT / "docs/failures.md") == set()


def test_the_api_reference_is_complete():
    error = gradconf.CheckFailed("kink", "")
    fields = {*vars(error), *type(error).__annotations__}
    keywords = {*signature(gradconf.gradcheck).parameters}
    keywords |= {*signature(gradconf.gradgradcheck).parameters}
    public = {*gradconf.__all__, *fields, *keywords} - {"func", "inputs", *KINDS}
    assert public - set(first_column("api.md")) == set()


def test_the_architecture_lists_every_part_in_import_order():
    parts = first_column("architecture.md")
    for path in (ROOT / "gradconf").rglob("*.py"):
        part = path.relative_to(ROOT / "gradconf").parts[0].removesuffix(".py")
        if not part.startswith("__"):
            source = path.read_text(encoding="utf-8")
            imported = re.findall(r"^ *(?:from|import) gradconf\.(\w+)", source, re.MULTILINE)
            assert set(imported) <= set(parts[: parts.index(part) + 1]), path


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.is_file()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", prose(PAGES[0]), re.MULTILINE)
    assert set(PAGES[1:]) - {ROOT / each for each in listed} == set()
