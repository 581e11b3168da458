"""The examples in the docs run, and fail with the messages that are shown."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

from gradconf.config.fields import CHECKS, KINDS
from gradconf.config.project import find_project
from gradconf.policy.approvals import load_policy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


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
