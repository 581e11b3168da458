"""The names of the JUnit properties, which the plugin writes and the summary and audit read."""

PREFIX = "gradconf."

# `gradconf.<check>.<outcome>` counts calls, and `gradconf.<check>.seconds` times them.
RAN = ("passed", "failed", "broken")
DESELECTED = "deselected"  # on, but left out by GRADCONF_ONLY
OUTCOMES = ("passed", "failed", "disabled", "broken", "crashing", DESELECTED)
SECONDS = "seconds"
# How the comparisons of Jacobians in a check were decided.
ROUTE = "route"  # the one that took the most evaluations
EVALUATIONS = "evaluations"  # of the function, in all comparisons
WITHIN_NOISE = "within_noise"  # calls that agreed only within the noise

KNOWN = "gradconf.known_failure"
RULE = "gradconf.rule"
APPROVAL = "gradconf.approval"
SURVEY = "gradconf.survey"
WATCH = "gradconf.watch"  # of a whole run: one for each Function
UNGOVERNED = "gradconf.ungoverned"  # the project table reached no check of this run
RAN_DESPITE_SKIP = "gradconf.subtests.passed"  # the test passed, and skipped only subtests


def is_ours(name: object) -> bool:
    return str(name).startswith(PREFIX) and name != RAN_DESPITE_SKIP
