"""Which project table applies to a file, and which to the run as a whole."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pytest

from gradconf.config.project import Project, find_project
from gradconf.errors import ConfigError


class Projects:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._found: dict[Path, Project] = {}

    def of(self, path: Path) -> Project:
        """The project of a file or folder."""
        if (project := self._found.get(path)) is None:
            project = find_project(path, self._config.rootpath) if path.is_dir() else None
            project = self._found[path] = project or self.of(path.parent)
        return project

    def readable(self, path: Path) -> Project:
        """The same, but a bad table is left for the tests under it to report."""
        try:
            return self.of(path)
        except ConfigError:
            return Project(self._config.rootpath)

    @cached_property
    def main(self) -> Project:
        """The project of the paths that the run was given, once pytest has parsed them."""
        start = self._config.invocation_params.dir
        first, *others = map(self.of, named_paths(start, self._config.args) or [start])
        agree = all(other.root == first.root for other in others)
        return first if agree else self.of(self._config.rootpath)


def named_paths(start: Path, arguments: Iterable[str]) -> list[Path]:
    """The files and folders among pytest's arguments, which may also be modules or test ids."""
    paths = [Path(os.path.abspath(start / each.partition("::")[0])) for each in arguments]
    return [path for path in paths if os.path.exists(path)]
