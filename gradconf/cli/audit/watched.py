"""What the jobs that ran with `--gradconf-watch` found."""

from gradconf.cli.errors import UsageError
from gradconf.config.project import Project
from gradconf.config.tables import toml_string
from gradconf.policy import properties
from gradconf.policy.watched import Watched, merged


def watch_sections(project: Project, notes: set[tuple[str, str]]) -> dict[str, list[str]]:
    texts = sorted(text for name, text in notes if name == properties.WATCH)
    try:
        functions = merged(Watched.from_json(text) for text in texts if text)
    except (ValueError, TypeError) as error:
        raise UsageError(f"a property {properties.WATCH} cannot be read: {error}") from None
    used = {
        entry for each in functions for found in each.findings for entry in each.entries_for(found)
    }
    faults = [
        f"{each.name} at {each.place}: {found.check} {found.cause}: "
        f"{next(iter(found.message.splitlines()), '')} "
        f"(if it is meant, add {toml_string(each.entries_for(found)[1])} to watch_allow)"
        for each in functions
        for found in each.accepting(project.watch_allow).faults
    ]
    unused = [entry for entry in project.watch_allow if texts and entry not in used]
    return {"faults that the watch found": faults, "unused entries of watch_allow": unused}
