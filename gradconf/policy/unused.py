"""Entries of the project's files that no test noted. `notes` holds JUnit properties."""

from collections.abc import Collection

from gradconf.config.project import Project
from gradconf.config.rules import Rule
from gradconf.policy import properties
from gradconf.policy.approvals import Approval, load_policy


def stale_rules(project: Project, notes: Collection[tuple[str, str]]) -> list[Rule]:
    """The `broken` rules that absorbed nothing."""
    rules = [rule for rule in project.rules if rule.kind == "broken"]
    return [rule for rule in rules if (properties.RULE, rule.label) not in notes]


def unused_approvals(project: Project, notes: Collection[tuple[str, str]]) -> list[Approval]:
    """The approvals that no check used. A forward comparison in the source may still need one."""
    approvals = load_policy(project.approvals).approvals if project.approvals else []
    return [each for each in approvals if (properties.APPROVAL, each.label) not in notes]
