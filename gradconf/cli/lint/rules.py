"""GC001, GC002 and GC003, for one parsed file."""

import ast
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from gradconf.cli.lint.names import Reference, references
from gradconf.config.fields import CHECKS, KINDS, TOLERANCES
from gradconf.config.project import Project
from gradconf.config.rules import matches_test
from gradconf.errors import unknown_name
from gradconf.policy.approvals import Approval, load_policy

_SHIMS = {"gradcheck", "gradgradcheck"}
_TORCH_MODULES = (
    "torch.autograd",
    "torch.autograd.gradcheck",
    "torch.testing._internal.common_utils",
)
_BY_NAME = {"enable", "disable", "broken", "crashes"}
_FIRST_ORDER = {*KINDS, "func", "inputs", "kwargs", "reference", "raise_exception"}
_SECOND_ORDER = {"grad_outputs", "gen_non_contig_grad_outputs"}
_KEYWORDS = {
    "gradconf.settings": set(KINDS),
    "pytest.mark.gradconf": set(KINDS),
    "gradconf.gradcheck": _FIRST_ORDER,
    "gradconf.report": _FIRST_ORDER,
    "gradconf.gradgradcheck": {
        *_FIRST_ORDER,
        *_SECOND_ORDER,
        "check_fwd_over_rev",
        "check_rev_over_rev",
    },
}
# Under adoption torch's names take the same. Its own test helpers call the function `fn`.
_ADOPTED = {
    f"{module}.{name}": _KEYWORDS[f"gradconf.{name}"] | ({"fn"} if "testing" in module else set())
    for module in _TORCH_MODULES
    for name in _SHIMS
}
_OWN_NAMES = {*_SHIMS, *_BY_NAME, "settings", "report", "adopt"}
_COMPARISONS = ("torch.testing.assert_close", "torch.allclose", "numpy.testing.assert_allclose")
# In the order in which they may be given by position, after the two values.
_DEFAULTS = {
    "torch.testing.assert_close": {"rtol": 1.3e-6, "atol": 1e-5},  # for float32
    "numpy.testing.assert_allclose": {"rtol": 1e-7, "atol": 0.0},
    **{
        f"{module}.{name}": {"rtol": 1e-5, "atol": 1e-8}
        for module in ("torch", "numpy")
        for name in ("allclose", "isclose")
    },
}


class Problem(NamedTuple):
    node: ast.expr | ast.alias | ast.keyword
    code: str
    message: str
    last_line: int | None = None  # of the call, where a comment may also stand


class Rules:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._policy = load_policy(project.approvals) if project.approvals else None
        listed = _COMPARISONS if project.lint_comparisons is None else project.lint_comparisons
        self._comparisons = listed if self._policy else ()
        self.used_by_comparisons: set[str] = set()
        # A file without any of these words has nothing to report.
        self.words = {*_SHIMS, "gradconf", *(each.rpartition(".")[2] for each in self._comparisons)}
        self._exports = {module: set(_SHIMS) for module in _TORCH_MODULES}
        self._exports |= {"torch": {"autograd"}, "gradconf": set(_OWN_NAMES)}
        for module, _, name in (each.rpartition(".") for each in self._comparisons):
            self._exports.setdefault(module, set()).add(name)

    def problems(self, file: Path, tree: ast.Module, source: bytes) -> Iterator[Problem]:
        uses = list(references(tree, source.splitlines(), self.words | _OWN_NAMES, self._exports))
        adopts = self._project.adopt or any(u.call and u.target == "gradconf.adopt" for u in uses)
        keywords = _KEYWORDS | _ADOPTED if adopts else _KEYWORDS
        for use in uses:
            module, _, name = use.target.rpartition(".")
            if use.target in _ADOPTED and not adopts:
                message = f"torch's {name} ignores gradconf's settings. Use gradconf.{name}"
                yield Problem(use.node, "GC001", message, (use.call or use.node).end_lineno)
            if use.call is None:
                continue
            if module == "gradconf" and name in _BY_NAME:
                yield from _unknown_checks(use.call)
            if use.target in keywords:
                yield from _unknown_settings(use.call, keywords[use.target])
            if use.target in keywords or use.target in self._comparisons:
                yield from self._loose_tolerances(file, use, use.call)

    def _loose_tolerances(self, file: Path, use: Reference, call: ast.Call) -> Iterator[Problem]:
        if self._policy is None:
            return
        is_comparison = use.target not in _KEYWORDS and use.target not in _ADOPTED
        defaults = _DEFAULTS.get(use.target, {})
        policy = self._policy._replace(limits={**self._policy.limits, **defaults})
        given = dict(zip(defaults, call.args[2 + use.skipped :], strict=False))
        given |= {each.arg: each.value for each in call.keywords if each.arg}
        for name in ("rtol", "atol") if is_comparison else TOLERANCES:
            value = _number(given.get(name))
            if value is None or not policy.needs_approval(name, value):
                continue
            approvals = [a for a in policy.covering(name, value) if self._may_cover(a, file, use)]
            if is_comparison:
                self.used_by_comparisons.update(each.label for each in approvals)
            if not approvals:
                limit = f"the limit for {use.target} is {policy.limits[name]!r}"
                remedy = f"Remove it, or add an approval to {policy.path.name}"
                yield Problem(
                    given[name], "GC002", f"{name}={value!r} is unapproved: {limit}. {remedy}"
                )

    def _may_cover(self, approval: Approval, file: Path, use: Reference) -> bool:
        """Only a run knows the parameters of a test, or which tests call a helper."""
        test_id = self._project.test_id(file.absolute(), "::".join(use.holders))
        pattern = approval.test.partition("[")[0]
        if matches_test(pattern, test_id):
            return True
        file_pattern, *names = pattern.split("::")
        if not names or not matches_test(file_pattern, test_id):
            return False
        if not any(holder.lower().startswith("test") for holder in use.holders):
            return True
        # Torch appends to names: TestOps::test_svd runs as TestOpsCPU::test_svd_cpu.
        return all(
            fnmatchcase(holder, name)
            or name.startswith((f"{holder}_", f"{holder}CPU", f"{holder}CUDA"))
            for holder, name in zip(use.holders, names, strict=False)
        )


def _unknown_checks(call: ast.Call) -> Iterator[Problem]:
    for each in call.args:
        if isinstance(each, ast.Constant) and each.value not in CHECKS:
            yield Problem(each, "GC003", unknown_name("check", each.value, CHECKS))


def _unknown_settings(call: ast.Call, valid: set[str]) -> Iterator[Problem]:
    for each in call.keywords:
        if each.arg is not None and each.arg not in valid:
            yield Problem(each, "GC003", unknown_name("setting", each.arg, valid))


def _number(node: ast.expr | None) -> float | None:
    match node:
        case ast.Constant(value=int(value) | float(value)):
            return value
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _number(operand)
    return None
