"""Entries of the project's files that nothing needs any more."""

from collections.abc import Collection

from gradconf.cli.lint import approvals_for_comparisons
from gradconf.config.project import Project
from gradconf.policy import properties
from gradconf.policy.approvals import load_policy


def unused_entries(project: Project, notes: Collection[tuple[str, str]]) -> dict[str, list[str]]:
    """The rules and approvals that no test noted, under their headings."""
    rules = [rule.label for rule in project.rules if rule.kind == "broken"]
    approvals = load_policy(project.approvals).approvals if project.approvals else []
    unused = [each.label for each in approvals if (properties.APPROVAL, each.label) not in notes]
    # A forward comparison uses its approval in the source, where no run can note it.
    in_source = approvals_for_comparisons(project) if unused else set()
    return {
        "stale broken rules, which absorbed nothing": [
            label for label in rules if (properties.RULE, label) not in notes
        ],
        "unused approvals": [label for label in unused if label not in in_source],
    }
