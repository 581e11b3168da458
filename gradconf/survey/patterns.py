"""Naming a set of tests with few patterns, and with none that names another test."""

from collections import Counter
from collections.abc import Collection, Iterable

from gradconf.config.rules import literal_pattern


class Patterns:
    def __init__(self, surveyed: Iterable[str]) -> None:
        self._variants = Counter(map(_function_of, set(surveyed)))

    def naming(self, tests: Collection[str]) -> list[str]:
        """A function's own name stands for all its parametrizations."""
        named = Counter(map(_function_of, tests))
        whole = {function for function, n in named.items() if n == self._variants[function]}
        ids = {_function_of(test) if _function_of(test) in whole else test for test in tests}
        return [literal_pattern(each) for each in sorted(ids)]


def _function_of(test_id: str) -> str:
    file, separator, name = test_id.partition("::")
    return file + separator + name.partition("[")[0]
