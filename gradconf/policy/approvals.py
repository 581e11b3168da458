"""The tolerance policy: a looser tolerance needs an entry in the approvals file."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gradconf.config.fields import DEFAULTS, TOLERANCES, Settings, make_layer
from gradconf.config.rules import literal_pattern, matches_test
from gradconf.config.tables import Table, read_toml, toml_string
from gradconf.errors import ConfigError, PolicyError


class Approval(NamedTuple):
    test: str
    bounds: Mapping[str, float]

    @property
    def label(self) -> str:
        bounds = ", ".join(f"{name}={value!r}" for name, value in sorted(self.bounds.items()))
        return f"{self.test} ({bounds})"


class Policy(NamedTuple):
    path: Path
    limits: Mapping[str, float]
    approvals: list[Approval]

    @classmethod
    def of_defaults(cls) -> "Policy":
        """What a project would have if it turned approvals on."""
        return cls(Path(), DEFAULTS, [])

    def needs_approval(self, name: str, value: float) -> bool:
        if name == "eps":
            return value not in (self.limits[name], DEFAULTS[name])
        return value > self.limits[name]

    def covering(self, name: str, value: float) -> list[Approval]:
        """The approvals whose bound reaches `value`, for whichever tests."""
        found = []
        for approval in self.approvals:
            if name in approval.bounds:
                bound = approval.bounds[name]
                low, high = sorted((self.limits[name] if name == "eps" else 0.0, bound))
                if low <= value <= high:
                    found.append(approval)
        return found

    def enforce(self, settings: Settings, test_id: str, *, lenient: bool) -> list[Approval]:
        """Return the approvals that these settings use, or raise for a missing one."""
        used, missing = [], {}
        for name in TOLERANCES:
            value = getattr(settings, name)
            if self.needs_approval(name, value):
                found = [a for a in self.covering(name, value) if matches_test(a.test, test_id)]
                used += found
                if not found:
                    missing[name] = value
        if missing and not lenient:
            raise PolicyError(self._request(missing, settings, test_id))
        return used

    def _request(self, missing: dict[str, float], settings: Settings, test_id: str) -> str:
        lines = [
            f"{name}={value!r} needs approval: the limit is {self.limits[name]!r} "
            f"(set by {settings.source(name)})"
            for name, value in missing.items()
        ]
        lines += [f"Remove it, or complete this entry in {self.path}:", "", "[[approval]]"]
        lines.append(f"test = {toml_string(literal_pattern(test_id))}")
        lines += [f"{name} = {value!r}" for name, value in missing.items()]
        advice = "# To see which overrides a whole suite needs: pytest --gradconf-survey"
        return "\n".join([*lines, 'reason = ""', 'approved_by = ""', "", advice])


def load_policy(path: Path) -> Policy:
    file = Table(read_toml(path), str(path), ("approvers", "limits", "approval"))
    limits = Table(file.values.get("limits", {}), f"[limits] in {path}", TOLERANCES)
    approvers = file.texts("approvers")
    entries = file.tables("approval", ("test", "reason", "approved_by", *TOLERANCES))
    return Policy(
        path,
        {**DEFAULTS, **make_layer(limits.values, limits.source).values},
        [_approval(entry, approvers) for entry in entries],
    )


def _approval(entry: Table, approvers: tuple[str, ...]) -> Approval:
    entry.text("reason")
    approver = entry.text("approved_by")
    if approver.casefold() not in map(str.casefold, approvers):
        raise ConfigError(
            f"{entry.source}: approved_by={approver!r} is not in approvers={list(approvers)}. "
            "Ask one of them, or add the name"
        )
    bounds = make_layer(entry.pick(TOLERANCES), entry.source).values
    if not bounds:
        raise ConfigError(f"{entry.source}: approves nothing. Set one of {', '.join(TOLERANCES)}")
    return Approval(entry.text("test"), bounds)
