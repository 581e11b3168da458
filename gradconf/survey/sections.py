"""The survey of one project, as it is printed."""

from collections.abc import Iterable, Iterator

from gradconf.config.project import Project
from gradconf.policy.surveyed import Surveyed
from gradconf.survey.failures import failure_lines, groups_of, table_lines
from gradconf.survey.patterns import Patterns
from gradconf.survey.tolerances import approval_lines, override_lines, values_to_keep
from gradconf.wording import one_line


def survey_sections(
    tests: list[Surveyed], project: Project, adopts: bool
) -> Iterator[tuple[str, Iterable[str]]]:
    """Titles with their lines. A section that is meant for a file holds nothing but TOML."""
    groups, kept = groups_of(tests), values_to_keep(tests)
    patterns = Patterns(each.test for each in tests)
    yield "gradconf survey", failure_lines(groups)
    yield "gradconf survey: tolerances", override_lines(kept)
    yield "gradconf survey: for the approvals file", approval_lines(tests, kept, patterns, project)
    where = f"# {one_line(str(project.root / 'pyproject.toml'))}"
    table = table_lines(groups, patterns, project, adopts)
    yield "gradconf survey: for pyproject.toml", [where, *table]
