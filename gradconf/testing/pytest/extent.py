"""Which tests a run has seen through to the end, so that it can call an entry unused."""

import re
from pathlib import Path

import pytest

from gradconf.config.environment import environment
from gradconf.config.rules import LITERAL, literal_pattern, matches_test
from gradconf.testing.pytest.projects import named_paths

# Pytest's options that leave tests out. Under xdist only these show it, and no hook does.
_NARROWING = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


class Extent:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.is_narrowed = bool(environment().only) or any(
            config.getoption(name, None) for name in _NARROWING
        )

    def covers(self, root: Path, pattern: str, unfinished: list[str]) -> bool:
        """Whether every test that `pattern` can name has passed. `unfinished` lists other ids."""
        if self.is_narrowed or any(
            matches_test(pattern, each) or matches_test(literal_pattern(each), pattern)
            for each in unfinished
        ):
            return False
        config = self._config
        start = config.invocation_params.dir
        whole = named_paths(start, [each for each in config.args if "::" not in each])
        usual = named_paths(config.rootpath, config.getini("testpaths"))
        holder = root / _fixed_path(pattern)
        places = [path for path in usual if path.is_relative_to(holder)] or [holder]
        return all(any(place.is_relative_to(path) for path in whole) for place in places)


def _fixed_path(pattern: str) -> str:
    """The file or folder that holds every test which `pattern` can name."""
    path = pattern.removeprefix(LITERAL).partition("::")[0]
    return path if pattern.startswith(LITERAL) else re.sub(r"(?s)[^/*?]*[*?].*", "", path)
