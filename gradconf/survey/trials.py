"""Running one call again: under strict, to second order, and with tighter tolerances."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile

from gradconf.config.fields import TOLERANCES, Layer, Settings, resolve
from gradconf.config.stack import RunningTest
from gradconf.policy.approvals import Policy
from gradconf.policy.gates import Gates
from gradconf.policy.ledger import ledger_of
from gradconf.policy.readers import naming_culprits
from gradconf.policy.surveyed import Need, Override, Surveyed
from gradconf.survey.findings import cause_of, finding_of
from gradconf.survey.places import place_of_argument, relative

# Runs these checks under these settings, goes on after a failure, and returns the failures.
Run = Callable[[Settings, list[str]], Mapping[str, Exception]]
Values = dict[str, float | None]  # for the loosened tolerances; None removes the overrides

SETUP = "outside any check"  # in place of a check's name, for an error that no rule can absorb
_SOURCE = "--gradconf-survey"
# A finer ladder would fit one draw of the inputs so closely that the next one fails.
_LADDER = [float(f"1e{power}") for power in range(-16, 7)]
_WRONG_SECOND_ORDER = ("second_order", "wrong_gradient")
_SECOND_ORDER_PASSES = 2**11  # of a full Jacobian: the test did not ask for this check


class Survey:
    """A block around the call's own checks. The survey runs as it ends, and changes no outcome."""

    def __init__(
        self,
        test: RunningTest,
        gates: Gates,
        settings: Settings,
        arguments: Layer,
        run: Run,
        inapplicable: Collection[str] = (),
    ) -> None:
        self._test, self._gates, self._settings = test, gates, settings
        self._run, self._inapplicable = run, inapplicable
        ledger = ledger_of(test)
        self._policy = ledger.policy or Policy.of_defaults()
        self._surveyed = ledger.surveyed = ledger.surveyed or Surveyed(test.test_id, [], [])
        self._loosening = {
            name: self._layers_that_loosen(name)
            for name in TOLERANCES
            if self._policy.needs_approval(name, getattr(settings, name))
        }
        self._needs = tuple(self._given_need(name, arguments) for name in self._loosening)
        self._causes: dict[str, str] = {}  # of the strict failures at the call's own tolerances
        self._passes: dict[frozenset[tuple[str, float | None]], bool] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        needs = self._needs  # a call that does not pass keeps the tolerances that it has
        if error is None or (isinstance(error, Exception) and self._gates.has_failed):
            self._gates.stop_counting()
            self._try_strict(call_failed=error is not None)
            if error is None:
                self._try_second_order()
                needs = self._least_needs()
        self._surveyed.calls.append(needs)

    def _try_strict(self, call_failed: bool) -> None:
        strict = self._strict({})
        for check, error in self._failures(strict, strict.checks).items():
            self._causes[check] = cause_of(error)
            self._note(check, error, needs_rule=check != SETUP, call_failed=call_failed)

    def _try_second_order(self) -> None:
        """As `gradgradcheck` would, so that no refusal of a strict check hides a wrong number."""
        own = self._settings
        if not own.check_backward_ad or "check_second_order" in own.changes():
            return
        # A wrong entry costs a hundred evaluations to confirm, and one says all about this test.
        if any(each[:2] == _WRONG_SECOND_ORDER for each in self._surveyed.findings):
            return
        passes = min(own.max_passes, _SECOND_ORDER_PASSES)
        plain = Layer({"strict": False, "check_second_order": True, "max_passes": passes}, _SOURCE)
        for check, error in self._failures(resolve((*own.layers, plain)), ["second_order"]).items():
            self._note(check, error, needs_rule=False, call_failed=False)

    def _least_needs(self) -> tuple[Need, ...]:
        least = without_eps = self._tighten({need.name: need.least for need in self._needs})
        if "eps" in least and self._passes_with(attempt := {**least, "eps": None}):
            least, without_eps = attempt, self._tighten(attempt)
        return tuple(
            need._replace(least=least[need.name], least_without_eps=without_eps[need.name])
            for need in self._needs
        )

    def _layers_that_loosen(self, name: str) -> list[Layer]:
        """Highest first, down to the first value that needs no approval."""
        setting = [layer for layer in self._settings.layers[::-1] if name in layer.values]
        return [*takewhile(lambda by: self._policy.needs_approval(name, by.values[name]), setting)]

    def _given_need(self, name: str, arguments: Layer) -> Need:
        overrides = tuple(
            Override(
                place_of_argument(name, self._test)
                if layer is arguments
                else relative(layer.source, self._test.project.root),
                name,
                layer.values[name],
            )
            for layer in self._loosening[name]
        )
        value = getattr(self._settings, name)
        return Need(name, overrides, getattr(self._strict({name: None}), name), value, value)

    def _strict(self, values: Values) -> Settings:
        """The call's settings with `values`, had the project table said `strict = true`."""
        layers = []
        for layer in self._settings.layers:
            gone = [name for name in values if any(layer is each for each in self._loosening[name])]
            kept = {name: value for name, value in layer.values.items() if name not in gone}
            layers.append(Layer(kept, layer.source))
        layers.insert(len(self._test.project.layers), Layer({"strict": True}, _SOURCE))
        tried = {name: value for name, value in values.items() if value is not None}
        return resolve((*layers, Layer(tried, _SOURCE)))

    def _failures(self, settings: Settings, checks: list[str]) -> Mapping[str, Exception]:
        checks = [c for c in checks if self._gates.allows(c) and c not in self._inapplicable]
        # No finding shows a culprit, but an existing rule may match one.
        with naming_culprits(None if self._gates.marked_broken.keys() & checks else False):
            return self._run(settings, checks) if checks else {}

    def _note(self, check: str, error: Exception, *, needs_rule: bool, call_failed: bool) -> None:
        if not self._gates.absorbing(check, error):
            finding = finding_of(check, error, self._test, needs_rule)
            self._surveyed.findings.append(finding._replace(call_failed=call_failed))

    def _tighten(self, values: Values) -> Values:
        names = [name for name in values if name != "eps"]  # no step is looser than another
        removed = {**values, **{name: None for name in names if self._loosening[name]}}
        if removed != values and self._passes_with(removed):  # as it mostly does
            return removed
        for name in names:
            values = {**values, name: self._least(name, values)}
        return values

    def _least(self, name: str, values: Values) -> float | None:
        given, limit = values[name], self._policy.limits[name]
        if given is None or not self._loosening[name] or self._passes_with({**values, name: None}):
            return None
        ladder = [*(rung for rung in sorted({limit, *_LADDER}) if limit <= rung < given), given]
        first = bisect_left(ladder[:-1], True, key=lambda v: self._passes_with({**values, name: v}))
        return ladder[first]

    def _passes_with(self, values: Values) -> bool:
        """Whether every strict check fares as well as it does with the call's own tolerances."""
        key = frozenset(values.items())
        if key not in self._passes:
            settings = self._strict(values)
            failures = self._failures(settings, settings.checks).items()
            self._passes[key] = all(self._causes.get(c) == cause_of(e) for c, e in failures)
        return self._passes[key]
