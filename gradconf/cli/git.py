"""What git ignores, where a repository starts, and which lines changed."""

import os
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from gradconf.cli.errors import UsageError

# A hook exports the first four for its own repository and directory, and git is asked about others
# here. The rest override or contradict the options that are given below.
_UNSET = {
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE"),
    *("GIT_DIFF_OPTS", "GIT_GLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"),
}


def _git(directory: Path | str, *arguments: str) -> str:
    command = ["git", "--literal-pathspecs", "-C", os.fspath(directory), *arguments]
    variables = {name: value for name, value in os.environ.items() if name not in _UNSET}
    try:
        done = subprocess.run(command, capture_output=True, check=False, env=variables)
    except OSError as error:
        raise UsageError(f"git cannot be run: {error}") from None
    if done.returncode:
        problem = os.fsdecode(done.stderr).strip()
        raise UsageError(f"git {arguments[0]} failed in {directory}: {problem}")
    return os.fsdecode(done.stdout)


def _rev_parse(directory: Path, *arguments: str) -> str:
    return _git(directory, "rev-parse", *arguments).rstrip("\n")


def _root(folder: Path) -> Path:
    return Path(_rev_parse(folder, "--show-toplevel")).resolve()


def _superproject(root: Path) -> Path | None:
    """The repository of which this one is a submodule."""
    found = _rev_parse(root, "--show-superproject-working-tree")
    return Path(found).resolve() if found else None


def ignored_under(directory: str) -> list[str]:
    """Ignored files and folders, as normalised paths that start with `directory`."""
    try:
        listing = _git(directory, "ls-files", "-oiz", "--exclude-standard", "--directory")
    except UsageError:  # outside a repository nothing is ignored
        return []
    return [os.path.normpath(os.path.join(directory, name)) for name in listing.split("\0") if name]


def from_repository(folder: Path) -> Path:
    """A folder's path from the top of its outermost repository; itself outside any."""
    try:
        root = _root(folder)
        while outer := _superproject(root):
            root = outer
        return folder.resolve().relative_to(root)
    except (UsageError, ValueError):
        return folder


class Changes:
    """The working tree against a revision, in whichever repository or submodule holds a file."""

    def __init__(self, folder: Path, revision: str) -> None:
        self._revision = revision
        self._root = cache(_root)
        self._baseline = cache(self._find_baseline)
        self._home: Path | None = None  # the repository in which the user named the revision
        with suppress(UsageError):
            self._home = self._root(Path.cwd())
        self._baseline(self._root(folder))  # a wrong revision is an error even without findings

    def lines(self, file: Path) -> set[int] | None:
        """The numbers of added and changed lines; `None` for a file that is all new."""
        file = file.resolve()
        try:
            root = self._root(file.parent)
        except UsageError:  # a link that leads out of the repository
            return None
        baseline = self._baseline(root)
        return baseline.lines(file.relative_to(root).as_posix()) if baseline else None

    def _find_baseline(self, root: Path) -> "_Baseline | None":
        outer = _superproject(root) if self._home in root.parents else None
        if outer is None:
            return _Baseline(root, self._revision)
        around = self._baseline(outer)
        pinned = around.pinned(root.relative_to(outer).as_posix()) if around else None
        return _Baseline(root, pinned) if pinned else None


class _Baseline:
    """One repository at one revision."""

    def __init__(self, root: Path, revision: str) -> None:
        self._root = root
        try:
            self._tree = _rev_parse(root, "--verify", "--end-of-options", f"{revision}^{{tree}}")
        except UsageError:
            raise UsageError(f"--diff: git knows no revision {revision!r} in {root}") from None
        self._tracked = set(_git(root, "ls-files", "-z").split("\0"))
        renames = self._diff("--name-status", "-z", "--diff-filter=R").split("\0")
        self._old_names = dict(zip(renames[2::3], renames[1::3], strict=False))

    def pinned(self, name: str) -> str | None:
        """The commit that a submodule had; `None` if it was added since."""
        entry = _git(self._root, "ls-tree", self._tree, "--", self._old_names.get(name, name))
        found = re.match(r"\d+ commit (\w+)", entry)
        return found[1] if found else None

    def lines(self, name: str) -> set[int] | None:
        if name not in self._tracked:
            return None
        options = ("--text", "-U0", "--inter-hunk-context=0", "--ignore-cr-at-eol")
        patch = self._diff(*options, "--", name, self._old_names.get(name, name))
        hunks = re.findall(r"^@@ \S+ \+(\d+)(?:,(\d+))? @@", patch, re.MULTILINE)
        return {int(start) + n for start, count in hunks for n in range(int(count or 1))}

    def _diff(self, *arguments: str) -> str:
        plain = ("--no-color", "--no-ext-diff", "--no-textconv")
        return _git(self._root, "diff", *plain, "-M", self._tree, *arguments)
