"""From the dotted class names of JUnit XML back to the ids that patterns match."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path

from gradconf.cli.files import files_under


class Ids:
    """A dotted name does not show where its folders end and its classes begin; the files do.

    It may also lack the first folders, if the runner started below the project's root, and may
    start with more: a `--junit-prefix`, or the folders above the root.
    """

    def __init__(self, root: Path) -> None:
        self._paths: defaultdict[str, set[str]] = defaultdict(set)  # by each end of a dotted name
        start = len(os.path.join(root, ""))
        self._add(file[start:].replace(os.sep, "/") for file in files_under(os.fspath(root)))

    def of_listed(self, files: Collection[str]) -> dict[str, str]:
        """The project's path for each file that pytest listed. Unknown files become known."""
        found = self._locate_all([dotted_name(file) for file in files])
        self._add(file for file in files if dotted_name(file) not in found)
        return {file: found.get(dotted_name(file), file) for file in files}

    def of_holders(self, names: Collection[str], wholes: Collection[str]) -> dict[str, str]:
        """The id of each module or class of one job. Those in `wholes` may also be folders."""
        found = self._locate_all(names, wholes)
        return {name: found.get(name) or _by_convention(name) for name in names}

    def _add(self, files: Iterable[str]) -> None:
        folders = set()
        for file in files:
            self._index(file, dotted_name(file))
            folders.add(file.rpartition("/")[0])
        for parts in (folder.split("/") for folder in folders if folder):
            for end in range(1, len(parts) + 1):
                self._index("/".join(parts[:end]), ".".join(parts[:end]) + "/")

    def _index(self, path: str, dotted: str) -> None:
        parts = dotted.split(".")
        # An extension alone names no file.
        for start in range(len(parts) - (not dotted.endswith("/") and not path.endswith(".py"))):
            self._paths[".".join(parts[start:])].add(path)

    def _locate_all(self, names: Collection[str], wholes: Collection[str] = ()) -> dict[str, str]:
        """One job has one prefix: that which finds the most files, with the fewest classes."""
        split = {name: name.split(".") for name in names}
        columns = zip(*split.values(), strict=False)
        shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        attempts = (
            {
                name: found
                for name, parts in split.items()
                if (found := self._locate(parts[prefix:], name in wholes))
            }
            for prefix in range(shared + 1)
        )
        return max(attempts, key=lambda ids: (len(ids), -"".join(ids.values()).count("::")))

    def _locate(self, parts: list[str], may_be_folder: bool) -> str | None:
        ends = [(".".join(parts[:end]), parts[end:]) for end in range(len(parts), 0, -1)]
        for dotted, classes in ends + [(".".join(parts) + "/", [])] * may_be_folder:
            paths = self._paths.get(dotted, set())
            exact = [path for path in paths if dotted_name(path) == dotted.rstrip("/")]
            if len(candidates := exact or list(paths)) == 1:
                return "::".join([*candidates, *classes])
        return None


def dotted_name(path: str) -> str:
    return path.removesuffix(".py").replace("/", ".")


def _by_convention(name: str) -> str:
    """Without the file, the classes are taken to be the last parts that start with a capital."""
    parts = name.split(".")
    classes = len(list(takewhile(lambda part: part[:1].isupper(), reversed(parts[1:]))))
    module = len(parts) - classes
    return "::".join(["/".join(parts[:module]) + ".py", *parts[module:]])
