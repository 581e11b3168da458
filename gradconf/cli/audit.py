"""`gradconf audit`: what no CI job ran."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from gradconf.cli.errors import UsageError
from gradconf.cli.junit import BITS, Jobs, Key, key_of
from gradconf.cli.unused import unused_entries
from gradconf.config.project import find_project
from gradconf.config.rules import matches_test

_EXAMPLES = 3


def audit(files: Sequence[Path], expect: Path | None) -> tuple[list[str], bool]:
    """The lines of the report, and whether it is clean."""
    project = find_project(Path.cwd())
    expected = _expected(expect) if expect else {}
    jobs = Jobs()
    for file in files:
        jobs.read(file)
    patterns = [*project.audit_allow, *(_dotted(key_of(each)) for each in project.audit_allow)]

    def reportable(key: Key) -> str | None:
        """A test's name, unless the allow list covers it."""
        name = expected.get(key) or "::".join(filter(None, key))
        forms = (name, _dotted(key))
        return None if any(matches_test(p, f) for p in patterns for f in forms) else name

    sections = {
        "tests that ran in no job": sorted(
            f"{name}: {' | '.join(' '.join(reason.split()) for reason in reasons)}"
            for key, reasons in _never_ran(jobs, expected)
            if (name := reportable(key))
        ),
        "enabled checks that ran in no job": list(_never_checked(jobs, reportable)),
        **unused_entries(project, jobs.notes),
    }
    lines = []
    for heading, findings in sections.items():
        if findings:
            lines += [f"{heading} ({len(findings)}):", *(f"  {each}" for each in findings)]
    return lines or [f"clean: {len(jobs.ran)} tests ran in {len(files)} job(s)"], not lines


def _never_ran(jobs: Jobs, expected: dict[Key, str]) -> Iterator[tuple[Key, list[str]]]:
    classes = {classname for classname, _ in (*jobs.ran, *jobs.skipped)}
    for key, reasons in jobs.skipped.items():
        # A file that one job skipped whole is judged test by test if another job collected it.
        collected = not key[0] and any(f"{each}.".startswith(f"{key[1]}.") for each in classes)
        if key not in jobs.ran and not collected:
            yield key, list(reasons)
    for key in expected.keys() - jobs.ran.keys() - jobs.skipped.keys():
        yield key, ["deselected in every job"]


def _never_checked(jobs: Jobs, reportable: Callable[[Key], str | None]) -> Iterator[str]:
    missed = {
        name: bits
        for key, deselected in jobs.deselected.items()
        if (bits := deselected & ~jobs.ran.get(key, 0)) and (name := reportable(key))
    }
    for check, bit in BITS.items():
        if tests := sorted(name for name, bits in missed.items() if bits & bit):
            more = f" and {len(tests) - _EXAMPLES} more" if len(tests) > _EXAMPLES else ""
            yield f"{check}: no GRADCONF_ONLY selects it for {', '.join(tests[:_EXAMPLES])}{more}"


def _expected(path: Path) -> dict[Key, str]:
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is missing or is not UTF-8 text: {error}") from None
    listing = takewhile(lambda line: not re.fullmatch("=+ .* =+", line), lines)
    found = {key_of(line): line for line in listing if "::" in line}
    if not found:
        raise UsageError(f"{path} lists no tests. Write it with: pytest --collect-only -q")
    return found


def _dotted(key: Key) -> str:
    """Folders, files and classes cannot be told apart in JUnit, so one separator joins all."""
    address, bracket, parameters = ".".join(filter(None, key)).strip(".").partition("[")
    return address.replace(".", "::") + bracket + parameters
