"""The backward hooks that an evaluation meets, and muting them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as modules

from gradconf.culprit.tap import Tap
from gradconf.custom.identity import is_torchs, place_of, shortened
from gradconf.function import tree
from gradconf.function.graph import Graph, edges_behind

Table = dict[Any, Callable[..., Any]]


class Hooks(Tap):
    """Use it inside `listening`, which undoes the muting."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, None] = {}  # each hook's name and place
        self.muted: Collection[str] = ()
        self._undo = ExitStack()
        self._modules: dict[nn.Module, None] = {}

    @contextmanager
    def listening(self) -> Iterator["Hooks"]:
        with self._undo:
            self._undo.callback(modules.register_module_forward_pre_hook(self._entering).remove)
            yield self

    def begin(self) -> None:
        for module in self._modules:  # each reads its hooks before it announces itself
            self._entering(module, ())

    def around(self, func: Callable[..., Any]) -> Callable[..., Any]:
        tapped = super().around(func)

        def then_the_graph(*args: Any, **kwargs: Any) -> Any:
            result = tapped(*args, **kwargs)
            outputs = tree.tensors_in(result, "").values()
            for leaf in Graph(outputs).leaves:
                self._meet(leaf._backward_hooks)
            for node in dict.fromkeys(node for node, _ in edges_behind(outputs)):
                # All Python hooks of a node share one table, which a new hook's handle knows.
                for register in (node.register_hook, node.register_prehook):
                    handle = register(_mute)
                    handle.remove()
                    self._meet(handle.hooks_dict_ref())
            return result

        return then_the_graph

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func is Tensor.register_hook:
            self._meet(args[0]._backward_hooks)
        return result

    def _entering(self, module: nn.Module, args: object) -> None:
        self._modules[module] = None
        for table in _tables_of(module):
            self._meet(table)

    def _meet(self, table: Table | None) -> None:
        for key, hook in list((table or {}).items()):
            if hook is _mute or is_torchs(getattr(hook, "__module__", None)):
                continue
            name = getattr(hook, "__name__", type(hook).__name__)
            self.found[label := f"the hook {name} at {shortened(place_of(hook))}"] = None
            if label in self.muted and table is not None:
                self._undo.callback(_put_back, table, key, hook)
                table[key] = _mute


def _tables_of(module: Any) -> Iterable[Table]:
    yield from (module._backward_hooks, module._backward_pre_hooks)
    yield from (modules._global_backward_hooks, modules._global_backward_pre_hooks)


def _mute(*gradients: object) -> None:
    pass


def _put_back(table: Table, key: object, hook: Callable[..., Any]) -> None:
    if key in table:  # unless the function has removed it
        table[key] = hook
