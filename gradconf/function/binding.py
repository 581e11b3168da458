"""The user's function with its arguments, made safe to call again and again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Generator, Tensor, nn

from gradconf.function import tree
from gradconf.function.backward import accumulated, needs_accumulation, returned
from gradconf.function.graph import Graph, edge_of, edges_behind, function_of
from gradconf.function.layouts import copy_with_strides
from gradconf.function.modules import Modules, Weight, swapped
from gradconf.function.reach import Held, held_by
from gradconf.function.slots import Slots
from gradconf.function.space import nested_values
from gradconf.function.stand_ins import with_attributes
from gradconf.function.state import RandomState, same_values

IN_PLACE_ON_A_LEAF = "leaf Variable"  # in each of torch's errors for it
_AS_THEY_ARE = nullcontext()


class Binding(Slots):
    """The slots hold the arguments, then the parameters of the modules that the function runs."""

    evaluations = 0  # calls of the function so far
    has_gradient: bool | None = None  # set where the outputs are a function's gradients
    in_place = False  # the function writes to its arguments, so it gets copies
    is_private = False  # nobody else can write to its outputs, so they need no copy
    frees_graphs = False  # as training does; only where no graph serves a second pass

    def __init__(
        self,
        func: Callable[..., Any],
        inputs: Any,
        kwargs: Mapping[str, Any],
        cleanup: ExitStack,
        *,
        masked: bool,
        parameters: bool,
    ) -> None:
        super().__init__(cleanup, masked)
        self.func = func
        self._wants_parameters = parameters
        self._arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        self._kwargs = dict(kwargs)
        self._flat = not kwargs and all(isinstance(each, Tensor) for each in self._arguments)
        found = list(tree.find(inputs, "inputs"))
        found += tree.find(self._kwargs, "kwargs") if kwargs else ()
        given = [(path, leaf) for path, leaf in found if isinstance(leaf, Tensor)]
        held = [Held(each, path) for path, each in found if isinstance(each, nn.Module)]
        held += held_by(func, () if self._flat else (*self._arguments, *kwargs.values()))

        generators = [leaf for _, leaf in found if isinstance(leaf, Generator)]
        self.random = RandomState({each.device for _, each in given}, generators)
        modules = [each for each in held if isinstance(each.thing, nn.Module)]
        self.modules = Modules(modules, {id(each) for _, each in given}, self._grads)
        cleanup.callback(self._undo_state)
        self._grads.keep([each.thing for each in held if isinstance(each.thing, Tensor)])

        self.overwritten: list[int] = []  # variables that forward writes to, unseen by autograd
        self.functions: set[type] = set()  # the custom Functions behind the outputs
        self.argument_count = len(given)
        self.parameter_slots = range(len(given), len(given))
        self._weights: list[Weight] = []
        self._restless: list[int] = []  # parameters that every forward writes to
        self._accumulates = self._weights_have_moved = self._shares_a_graph = False
        self._add_slots(given)

    def first_call(self) -> Any:
        """Call the function as the user would, and learn what it does besides returning."""
        __tracebackhide__ = True
        if not self._wants_parameters:
            self._require_variables()
        result = self.modules.watched(self._learn_writes)
        if self.modules.settle() | self.random.add_devices():
            result = self.modules.watched(lambda: self.call(self.tensors))
        is_stale = self.modules.cut_histories()
        self._survey(result)
        self._require_variables()
        self.modules.leave_alone([self.kept[slot] for slot in self.variables if slot in self.kept])
        self._shares_a_graph = self._keep_reached_results(result)
        if self._weights and (self.modules.is_volatile or self._weights_have_moved):
            result = self.call(self.tensors)
            self._restless = [s for s in self.parameter_slots if self._has_changed(s)]
        return self.call(self.tensors) if is_stale or self._shares_a_graph else result

    def call(self, tensors: Sequence[Tensor], *, moved: bool = False) -> Any:
        """Call the function with these tensors in its slots. `moved`: their values are not kept."""
        __tracebackhide__ = True
        for slot in self._restless:
            self.kept[slot].reattach() if moved else self.kept[slot].put_back()
        passed = tensors[: self.argument_count]
        return self._invoke(copies_of(passed) if self.in_place else passed, tensors)

    def gradients(
        self,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        tensors: Sequence[Tensor],
        slots: Sequence[int],
        **options: Any,
    ) -> Sequence[Tensor | None]:
        """For each slot, the gradient of outputs that were computed from `tensors`."""
        __tracebackhide__ = True
        used = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        if not used or not slots:
            return [None] * len(slots)
        outputs, cotangents = zip(*used, strict=True)
        targets, replaced = tuple(map(tensors.__getitem__, slots)), []
        if tensors is not self.tensors:
            # Beside a substitute, a closure may still hold the original: both shares count.
            replaced = [slot for slot in slots if tensors[slot] is not self.tensors[slot]]
            targets += tuple(self.tensors[slot] for slot in replaced)
        found: Sequence[Tensor | None]
        with self._parameters_from(tensors):  # a checkpoint runs its modules again
            if self._accumulates and not options:
                found = accumulated(outputs, targets, cotangents)
            else:
                # Part of the graph may be the user's own, which must stay usable.
                keep = not self.frees_graphs or self._shares_a_graph
                found = returned(outputs, targets, cotangents, keep, **options)
        if not replaced:
            return found
        total: dict[int, Tensor] = {}
        for slot, gradient in zip((*slots, *replaced), found, strict=True):
            if gradient is not None:
                total[slot] = total[slot] + gradient if slot in total else gradient
        return [total.get(slot) for slot in slots]

    def strided(self, output: Tensor) -> Tensor:
        if output.is_nested:
            return nested_values(output)
        if output.layout == torch.strided:
            return output
        return output.to_dense(masked_grad=self.masked)

    def restore(self) -> list[int]:
        """Put all values back. Returns the slots that had changed, but for restless parameters."""
        changed = [slot for slot, kept in self.kept.items() if kept.put_back()]
        return [slot for slot in changed if slot not in self._restless]

    def reset(self) -> None:
        """Return to the state in which each evaluation starts."""
        self.random.reset()
        self.modules.reset()
        torch.clear_autocast_cache()  # it holds casts of leaves by identity, whatever their values

    def reached_directly(self, result: Any, slots: Sequence[int]) -> list[int]:
        """Of slots that were given substitutes, those whose originals `result` depends on."""
        edges = set(edges_behind(tree.tensors_in(result, "").values()))
        return [slot for slot in slots if edges and edge_of(self.tensors[slot]) in edges]

    def _invoke(self, passed: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        __tracebackhide__ = True
        self.reset()
        self.evaluations += 1
        arguments, kwargs = passed, self._kwargs
        if not self._flat:
            arguments, kwargs = tree.replace((self._arguments, kwargs), iter(passed))
        with self._parameters_from(tensors):
            return self.func(*arguments, **kwargs)

    def _parameters_from(self, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
        if not self._weights or tensors is self.tensors:
            return _AS_THEY_ARE
        pairs = zip(self._weights, tensors[self.argument_count :], strict=False)
        return swapped([(old, new) for old, new in pairs if new is not old.tensor])

    def _learn_writes(self) -> Any:
        __tracebackhide__ = True
        try:
            result = self.call(self.tensors)
        except RuntimeError as error:
            if IN_PLACE_ON_A_LEAF not in str(error):
                raise
            self.in_place = True
        if not (self.restore() or self.in_place):
            return result
        self.in_place = True
        self.modules.rewind()
        passed = copies_of(self.tensors)
        histories = [each.grad_fn for each in passed]
        result = self._invoke(passed, self.tensors)
        through_a_closure = self.restore()
        self.overwritten = [
            slot
            for slot in self.variables
            if slot in self.kept and passed[slot].grad_fn is histories[slot]
            if slot in through_a_closure or not same_values(passed[slot].data, self.values(slot))
        ]
        return result

    def _survey(self, result: Any) -> None:
        graph = Graph(tree.tensors_in(result, "").values())
        self._grads.keep(graph.leaves)
        self.functions.update(map(function_of, graph.custom_nodes))
        if self._wants_parameters:
            self._wants_parameters = False
            weights = self.modules.weights(set(map(id, graph.leaves)))
            self._weights = [each for each in weights if id(each.tensor) not in self._ids]
            self._weights_have_moved = self._add_slots([each[:2] for each in self._weights])
            self.parameter_slots = range(self.argument_count, len(self.tensors))
        self._accumulates = needs_accumulation(self.functions, bool(self._weights))

    def _require_variables(self) -> None:
        __tracebackhide__ = True
        if not self.variables:
            raise ValueError(
                "gradcheck expects at least one input tensor to require gradient, "
                "but none of them have requires_grad=True."
            )

    def _undo_state(self) -> None:
        self.modules.rewind()
        self.random.reset()
        torch.clear_autocast_cache()


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that a function may write to, and through which gradients flow."""
    return [with_attributes(each, copy_with_strides(each)) for each in tensors]
