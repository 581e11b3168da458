"""`gradconf audit`: what no CI job ran."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradconf.cli.audit.ids import Ids
from gradconf.cli.audit.junit import BITS, UNCOLLECTED, Case, Job, merged
from gradconf.cli.audit.listing import Listing, read_listing
from gradconf.cli.audit.watched import watch_sections
from gradconf.cli.lint import approvals_for_comparisons
from gradconf.config.project import Project, find_project
from gradconf.config.rules import literal_pattern, matches_test
from gradconf.policy import properties
from gradconf.policy.unused import stale_rules, unused_approvals

_EXAMPLES = 3


def audit(files: Sequence[Path], expect: Path | None) -> tuple[list[str], bool]:
    """The lines of the report, and whether it is clean."""
    project = find_project(Path.cwd())
    jobs = _Jobs(project)
    listed = jobs.expect(read_listing(expect)) if expect else []
    for file in files:
        jobs.add(file)
    ran = sum(bool(case.ran) for case in jobs.cases.values())
    sections = {
        "jobs without tests": jobs.empty or ([] if ran else ["no test ran in any job"]),
        "modules that failed to import": sorted(
            literal_pattern(test) for test, case in jobs.cases.items() if case.error
        ),
        "jobs in which the project table governed no check": jobs.ungoverned(),
        "tests that ran in no job": sorted(jobs.never_ran(listed)),
        "enabled checks that ran in no job": list(jobs.never_checked()),
        "stale broken rules, which absorbed nothing": [
            rule.label for rule in stale_rules(project, jobs.notes)
        ],
        "unused approvals": _unused_approvals(project, jobs.notes),
        **watch_sections(project, jobs.notes),
    }
    lines = []
    for heading, findings in sections.items():
        if findings:
            lines += [f"{heading} ({len(findings)}):", *(f"  {each}" for each in findings)]
    return lines or [f"clean: {ran} tests ran in {len(files)} job(s)"], not lines


def _unused_approvals(project: Project, notes: set[tuple[str, str]]) -> list[str]:
    unused = [each.label for each in unused_approvals(project, notes)]
    # A forward comparison uses its approval in the source, where no run can note it.
    in_source = approvals_for_comparisons(project) if unused else set()
    return [label for label in unused if label not in in_source]


class _Jobs:
    """All jobs together, with one record for each distinct id."""

    def __init__(self, project: Project) -> None:
        self.cases: dict[str, Case] = {}
        self.notes: set[tuple[str, str]] = set()
        self.empty: list[str] = []
        self._allowed = project.audit_allow
        self._ids = Ids(project.root)
        self._holders: set[str] = set()  # the modules and classes whose tests some job collected
        self._wholes: set[str] = set()  # those, and folders, that some job stopped at as a whole
        self._ungoverned: list[str] = []
        self._governed = False

    def expect(self, listing: Listing) -> list[str]:
        """Take note of the files that pytest could not list, and return the ids that it did."""
        tests = [test.partition("::") for test in listing.tests]
        paths = self._ids.of_listed({*listing.uncollected, *(file for file, _, _ in tests)})
        for file in listing.uncollected:
            self.cases[paths[file]] = UNCOLLECTED
        return [f"{paths[file]}::{name}" for file, _, name in tests]

    def add(self, file: Path) -> None:
        job = Job(file)
        if not job.cases:
            self.empty.append(str(file))
        wholes = {holder for holder, cases in job.cases.items() if "" in cases}
        for dotted, holder in self._ids.of_holders(job.cases, wholes).items():
            if dotted in wholes:
                self._wholes.add(holder)
            if any(job.cases[dotted]):
                self._holders.add(holder)
            for name, case in job.cases[dotted].items():
                test = f"{holder}::{name}" if name else holder
                if (earlier := self.cases.setdefault(test, case)) is not case:
                    self.cases[test] = merged(earlier, case)
        self.notes |= job.notes
        advice = sorted(value for name, value in job.notes if name == properties.UNGOVERNED)
        self._ungoverned += [f"{file}: {each}" for each in advice]
        self._governed |= job.ran_a_check and not advice

    def ungoverned(self) -> list[str]:
        """A job may hold no gradient test, as long as another does."""
        return [] if self._governed else self._ungoverned

    def never_ran(self, listed: list[str]) -> Iterator[str]:
        missed = {
            test: case.reasons
            for test, case in self.cases.items()
            if case.reasons
            # What one job skipped whole is judged test by test if another job collected it.
            and not (test in self._wholes and _holds_any(test, self._holders))
        }
        for test in listed:
            if test not in self.cases:
                wholes = [each for each in self._wholes if _holds_any(each, {test})]
                reasons = tuple(reason for each in wholes for reason in self.cases[each].reasons)
                if not any(each in missed or self.cases[each].error for each in wholes):
                    missed[test] = reasons or ("deselected in every job",)
        for test, reasons in missed.items():
            if self._is_reportable(test):
                why = " | ".join(" ".join(reason.split()) for reason in dict.fromkeys(reasons))
                yield f"{literal_pattern(test)}: {why}"

    def never_checked(self) -> Iterator[str]:
        missed = defaultdict(list)
        for test, case in self.cases.items():
            if (bits := case.deselected & ~case.ran) and self._is_reportable(test):
                for check in (check for check, bit in BITS.items() if bits & bit):
                    missed[check].append(test)
        for check, tests in sorted(missed.items()):
            examples = ", ".join(map(literal_pattern, sorted(tests)[:_EXAMPLES]))
            more = f" and {len(tests) - _EXAMPLES} more" if len(tests) > _EXAMPLES else ""
            yield f"{check}: no GRADCONF_ONLY selects it for {examples}{more}"

    def _is_reportable(self, test: str) -> bool:
        return not any(matches_test(pattern, test) for pattern in self._allowed)


def _holds_any(whole: str, ids: set[str]) -> bool:
    return whole in ids or any(each.startswith((f"{whole}::", f"{whole}/")) for each in ids)
