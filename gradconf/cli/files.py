"""The files of a project: those outside virtual environments that git does not ignore."""

import os
from collections.abc import Iterator

from gradconf.cli.git import ignored_under


def files_under(top: str, suffix: str = "") -> Iterator[str]:
    ignored: set[str] = set()
    for folder, folders, names in os.walk(top):
        if folder != top and ("pyvenv.cfg" in names or "conda-meta" in folders):
            folders.clear()
            continue
        if folder == top or ".git" in names or ".git" in folders:  # a submodule has its own list
            ignored.update(ignored_under(folder))
        start = os.path.join(os.path.normpath(folder), "").removeprefix(f".{os.path.sep}")
        folders[:] = [name for name in folders if name != ".git" and start + name not in ignored]
        files = (start + name for name in names if name.endswith(suffix))
        yield from (file for file in files if file not in ignored)
