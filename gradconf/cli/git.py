"""What git ignores, and which lines changed."""

import os
import re
import subprocess
from pathlib import Path

from gradconf.cli.errors import UsageError


def _git(directory: Path, *arguments: str) -> str:
    command = ["git", "--literal-pathspecs", "-C", os.fspath(directory), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=False)
    except OSError as error:
        raise UsageError(f"git cannot be run: {error}") from None
    if done.returncode:
        raise UsageError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)


def ignored_under(directory: Path) -> set[str]:
    """Ignored files and folders, as paths that start with `directory`."""
    try:
        listing = _git(directory, "ls-files", "-oiz", "--exclude-standard", "--directory")
    except UsageError:  # outside a repository nothing is ignored
        return set()
    return {os.path.join(directory, name.rstrip("/")) for name in listing.split("\0") if name}


class Changes:
    """The working tree against a revision."""

    def __init__(self, directory: Path, revision: str) -> None:
        self._root = Path(_git(directory, "rev-parse", "--show-toplevel").rstrip("\n"))
        try:
            tree = _git(
                self._root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}"
            )
        except UsageError:
            raise UsageError(f"--diff: git knows no revision {revision!r}") from None
        self._diff = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "-M", tree.strip())
        self._tracked = set(_git(self._root, "ls-files", "-z").split("\0"))
        renames = _git(self._root, *self._diff, "--name-status", "-z", "--diff-filter=R").split(
            "\0"
        )
        self._old_names = dict(zip(renames[2::3], renames[1::3], strict=False))

    def lines(self, file: Path) -> set[int] | None:
        """The numbers of added and changed lines; `None` for a file that is all new."""
        name = Path(os.path.relpath(file.resolve(), self._root)).as_posix()
        if name not in self._tracked:
            return None
        options = ("--text", "-U0", "--inter-hunk-context=0", "--ignore-cr-at-eol")
        patch = _git(self._root, *self._diff, *options, "--", name, self._old_names.get(name, name))
        hunks = re.findall(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", patch, re.MULTILINE)
        return {int(start) + n for start, count in hunks for n in range(int(count or 1))}
