"""The modules that a call runs: finding them, holding their state still, and their parameters."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from gradconf.function.reach import Held
from gradconf.function.snapshot import Contents, Snapshot
from gradconf.function.state import GradFields, Kept
from gradconf.function.tree import unique


class Weight(NamedTuple):
    """A parameter, with every table of a module that it stands in, and its key there."""

    path: str
    tensor: Tensor
    places: list[tuple[dict[str, Any], str]]


class Modules:
    """`held` are known beforehand. Others show themselves when they run inside `watched`."""

    def __init__(self, held: list[Held], arguments: Collection[int], grads: GradFields) -> None:
        self._held = held
        self._arguments = arguments  # the ids of tensors that the binding looks after
        self._grads = grads
        self._roots: list[nn.Module] = []
        self._original = self._start = Snapshot(arguments)  # each evaluation begins at `_start`
        self._reset_values: list[Kept] = []
        self.ran: dict[int, tuple[nn.Module, set[int]]] = {}  # with the parameters that it had
        self._met: dict[int, list[Contents]] = {}  # first seen in the middle of a call
        self._left: dict[int, list[Contents]] = {}
        self._thread = get_ident()
        self.is_volatile = False  # whether a call changes some state
        for each in held:
            self._add(each.thing)
        self._lasting = set(self._original.seen)  # what was there before the latest call

    def watched(self, call: Callable[[], Any]) -> Any:
        """Make a call, and note the modules that it runs."""
        __tracebackhide__ = True
        if "torch._dynamo" in sys.modules:
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        self.ran = {}
        entering = register_module_forward_pre_hook(self._enter)
        leaving = register_module_forward_hook(self._leave)
        try:
            return call()
        finally:
            entering.remove()
            leaving.remove()
            self._keep_outer_changes()

    def settle(self) -> bool:
        """Start every evaluation from the present state. Returns whether to call once more."""
        if not self._roots:
            return False
        self.is_volatile = self._original.has_changed()
        if not self.is_volatile and len(self._original.seen) == len(self._lasting):
            return False
        if self.is_volatile:
            self._start = Snapshot(self._arguments)
            for root in self._roots:
                self._start.add(root)
            self._reset_values = self._start.kept
        self._lasting = set(self._start.seen)
        return True

    def cut_histories(self) -> bool:
        return self.is_volatile and self._start.cut_histories()

    def leave_alone(self, varied: Collection[Kept]) -> None:
        """Choose the values that `reset` puts back: never those that the check itself moves."""
        ids, storages = {id(each.tensor) for each in varied}, {each.storage for each in varied}
        self._reset_values = [
            each
            for each in self._start.kept
            if id(each.tensor) not in ids and not (each.storage and each.storage in storages)
            if self.is_volatile or not isinstance(each.tensor, nn.Parameter)
        ]

    def reset(self) -> None:
        if self._roots:
            self._start.put_back(self._reset_values)

    def rewind(self) -> None:
        """Put everything back as it was before the check."""
        self._original.put_back(self._original.kept)

    def weights(self, in_graph: Collection[int]) -> list[Weight]:
        """The trainable parameters of the modules that ran, and held ones that the outputs use."""
        names: dict[int, str] = {}
        taken: dict[str, int] = {}
        for held in self._held:
            for path, module in held.thing.named_modules(prefix=held.name or _label(held.thing)):
                if id(module) not in names:
                    names[id(module)] = unique(path, taken)
        running = [each.thing for each in self._held if each.is_called]
        running += [module for module, _ in self.ran.values()]
        running += [
            module
            for each in self._held
            for module in each.thing.modules()
            if any(id(parameter) in in_graph for parameter in module.parameters(False))
        ]
        found: dict[int, Weight] = {}
        visited: set[nn.Module] = set()
        for root in running:
            if root not in visited:
                prefix = names.get(id(root)) or unique(_label(root), taken)
                for path, module in root.named_modules(visited, prefix):
                    self._collect(module, path, found)
        return list(found.values())

    def _collect(self, module: nn.Module, path: str, found: dict[int, Weight]) -> None:
        table = module._parameters
        used = self.ran[id(module)][1] if id(module) in self.ran else self._lasting
        for name, tensor in table.items():
            if (
                tensor is not None
                and tensor.requires_grad
                and not nn.parameter.is_lazy(tensor)
                and id(tensor) in self._lasting  # not made anew by each call
                and id(tensor) in used  # nor set aside by `functional_call`
            ):
                weight = found.setdefault(id(tensor), Weight(f"{path}.{name}", tensor, []))
                if isinstance(table, dict):  # a scripted module keeps its own, as a closure would
                    weight.places.append((table, name))

    def _add(self, module: nn.Module) -> list[Contents]:
        snapshot = self._original
        contents, tensors = len(snapshot.contents), len(snapshot.tensors)
        self._roots.append(module)
        snapshot.add(module)
        self._grads.keep(snapshot.tensors[tensors:])
        return snapshot.contents[contents:]

    def _enter(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or get_ident() != self._thread:
            return
        self.ran[id(module)] = module, {id(each) for _, each in module._parameters.items()}
        if id(module) not in self._original.seen and id(module) not in self._start.seen:
            self._met[id(module)] = self._add(module)

    def _leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._met:
            self._left[id(module)] = [Contents(each.container) for each in self._met[id(module)]]

    def _keep_outer_changes(self) -> None:
        """What changed after a module returned was only lent to it, as by `functional_call`."""
        for key, met in self._met.items():
            for original, left in zip(met, self._left.get(key, met), strict=True):
                if left.has_changed():
                    now = Contents(original.container)
                    original.keys, original.items = now.keys, now.items
        self._met, self._left = {}, {}


@contextmanager
def swapped(substitutes: list[tuple[Weight, Tensor]]) -> Iterator[None]:
    """Let modules use other tensors in the place of some parameters."""
    try:
        for weight, tensor in substitutes:
            for table, name in weight.places:
                table[name] = tensor
        yield
    finally:
        for weight, _ in substitutes:
            for table, name in weight.places:
                table[name] = weight.tensor


def _label(module: nn.Module) -> str:
    return type(module).__name__
