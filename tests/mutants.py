"""The engine with one threshold changed a hundredfold, or with one route switched off.

A change is made in place and never undone, so each is for a process of its own.
"""

import ast
import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from math import inf
from typing import NamedTuple

from gradconf.jacobian import linearity
from gradconf.jacobian.blocks import Blocks
from gradconf.jacobian.careful import CarefulProbes
from gradconf.jacobian.comparison import Comparison
from gradconf.jacobian.groups import Groups
from gradconf.jacobian.locate import Search
from gradconf.jacobian.quick import QuickProbes
from gradconf.oracles.precision import Precision

MODULES = {
    "oracles": "precision room casts stencils differences line ladder local_slopes",
    "jacobian": "bound tolerance modes linearity quick steps difference forecast units sizes "
    "judge doubt hearing locate homing sweep blocks careful dense groups comparison vacuity",
    "function": "reverse repeats noise draws space",
    "checks": "undefined_grad",
}
_FACTS = {"_USUAL", "_DOUBLE_ROUNDOFF"}  # torch's defaults and a property of float64: not choices


class Mutant(NamedTuple):
    name: str
    change: str
    apply: Callable[..., None]
    reader: str | None  # what `reading` must have seen in a test that can catch it

    @property
    def label(self):
        return f"{self.name} {self.change}"


def thresholds():
    for part, names in MODULES.items():
        for short in names.split():
            module = importlib.import_module(f"gradconf.{part}.{short}")
            for name in _constants(module):
                for label, path in _numbers(getattr(module, name)):
                    for change, factor in (("up", 100), ("down", 0.01)):
                        apply = partial(_scale, module, name, path, factor)
                        reader = f"{short}.{name}" if not path else None
                        title = f"{short}.{name}{label}".replace("._TABLE", "")
                        yield Mutant(title, change, apply, reader)


def routes():
    def probes(route):
        return QuickProbes, "prove", False, lambda self: self._route == route

    switches = {
        "probes": probes("probes"),
        "probes within the tolerance": probes("probes within the tolerance"),
        "probes of single inputs": probes("probes of single inputs"),
        "ladders of steps": (CarefulProbes, "prove", False),
        "groups of inputs": (Groups, "examine", None),
        "blocks of rows": (Blocks, "verify", None),
        "the full Jacobian": (Comparison, "_may_sweep", False),
        "guessing": (Search, "by_guessing", None),
        "the second turn": (QuickProbes, "_run", True, lambda self: self._only is not None),
    }
    for name, switch in switches.items():
        yield Mutant(name, "off", partial(_answer, *switch), None)
    stand_ins = {
        "the linearity test": ("try_in_pieces", lambda *_: None),
        "probes in pieces": ("assembled", lambda jacobian, _, vector: jacobian.apply(vector)),
    }
    for name, stand_in in stand_ins.items():
        yield Mutant(name, "off", partial(_bind, linearity, *stand_in), None)


@contextmanager
def reading():
    """Collects the names of the thresholds on the lines that run."""
    found, lines = set(), _lines()
    _clear_caches()

    def on_line(frame, event, _):
        found.update(lines[frame.f_code.co_filename].get(frame.f_lineno, ()))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in lines else None)
    try:
        yield found
    finally:
        sys.settrace(None)


def _answer(owner, method, answer, applies=lambda self: True):
    original = getattr(owner, method)

    def replaced(self, *args, **kwargs):
        return answer if applies(self) else original(self, *args, **kwargs)

    setattr(owner, method, replaced)


@cache
def _tree(module):
    return ast.parse(inspect.getsource(module))


def _assignments(module):
    return [node for node in _tree(module).body if isinstance(node, ast.Assign)]


def _names(node, context):
    nodes = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each for each in nodes if isinstance(each.ctx, context)]


def _constants(module):
    names = (name.id for node in _assignments(module) for name in _names(node, ast.Store))
    return [name for name in names if name.isupper() and name not in _FACTS]


def _numbers(value):
    """The label and the path of each threshold in a constant. A plain row of numbers is one."""
    if type(value) in (int, float):
        yield "", ()
    elif hasattr(value, "_fields"):
        for index, field in enumerate(value._fields):
            if type(value[index]) in (int, float) and 0 < value[index] < inf:
                yield f".{field}", (index,)
    elif type(value) is tuple and all(type(each) in (int, float) for each in value):
        yield "", ()
    elif type(value) is tuple and all(isinstance(each, Precision) for each in value):
        for index, record in enumerate(value):
            dtype = str(record.dtype).removeprefix("torch.")
            yield from ((f".{dtype}{label}", (index, *path)) for label, path in _numbers(record))


def _scaled(value, path, factor, whole):
    if path:
        items = list(value)
        items[path[0]] = _scaled(items[path[0]], path[1:], factor, whole)
        return getattr(value, "_make", tuple)(items)
    if type(value) is tuple:
        return tuple(_scaled(each, (), factor, whole) for each in value)
    return max(1, round(value * factor)) if whole and type(value) is int else value * factor


def _scale(module, name, path, factor, *, whole=False):
    """A count must stay `whole`, and is then at least one."""
    _bind(module, name, _scaled(getattr(module, name), path, factor, whole))
    _clear_caches()


def _clear_caches():
    for each in _package():
        for value in vars(each).values():
            if inspect.isroutine(value) and hasattr(value, "cache_clear"):
                value.cache_clear()


def _bind(module, name, value):
    """Also where it was imported by name, and in the constants that were computed from it."""
    setattr(module, name, value)
    for node in _assignments(module):
        if any(each.id == name for each in _names(node, ast.Load)):
            computed = {}
            exec(compile(ast.Module([node], []), module.__file__, "exec"), vars(module), computed)
            for item in computed.items():
                _bind(module, *item)
    for other in _package():
        if _imports(other).get(name) == module.__name__:
            _bind(other, name, value)


def _package():
    return [module for name, module in sys.modules.items() if name.startswith("gradconf.")]


@cache
def _imports(module):
    nodes = (node for node in _tree(module).body if isinstance(node, ast.ImportFrom))
    return {alias.name: node.module for node in nodes for alias in node.names}


@cache
def _lines():
    found = defaultdict(lambda: defaultdict(list))
    for module in _package():
        homes = dict.fromkeys(_constants(module), module.__name__) | _imports(module)
        for name in _names(_tree(module), ast.Load):
            if name.id.isupper() and name.id in homes:
                home = homes[name.id].rpartition(".")[2]
                found[module.__file__][name.lineno].append(f"{home}.{name.id}")
    return found
