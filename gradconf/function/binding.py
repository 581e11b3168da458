"""The user's function with its arguments, made safe to call again and again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Generator, Tensor, nn

from gradconf.function import tree
from gradconf.function.backward import accumulated, needs_accumulation
from gradconf.function.graph import Graph, edge_of, edges_behind, function_of
from gradconf.function.layouts import Form, copy_with_strides, overlapping, overlaps_itself
from gradconf.function.modules import Modules, Weight, swapped
from gradconf.function.reach import Held, held_by
from gradconf.function.space import is_float, is_strided, nested_values
from gradconf.function.stand_ins import dressed_as, with_attributes
from gradconf.function.state import GradFields, Kept, RandomState, same_values

IN_PLACE_ON_A_LEAF = "leaf Variable"  # in each of torch's errors for it
_AS_THEY_ARE = nullcontext()


class Binding:
    """Lists every tensor of a call in a numbered slot, such that each one can be varied alone.

    The user's own tensors are kept wherever possible, since a function may also reach them
    through a closure. `cleanup` undoes whatever is done to them, and to the modules that run.
    """

    evaluations = 0  # calls of the function so far
    has_gradient: bool | None = None  # set where the outputs are a function's gradients
    in_place = False  # the function writes to its arguments, so it gets copies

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
        self.func = func
        self.masked = masked
        self._cleanup = cleanup
        self._wants_parameters = parameters
        self._arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        self._kwargs = dict(kwargs)
        self._flat = not kwargs and all(isinstance(each, Tensor) for each in self._arguments)
        found = list(tree.find(inputs, "inputs"))
        found += tree.find(self._kwargs, "kwargs") if kwargs else ()
        given = [(path, leaf) for path, leaf in found if isinstance(leaf, Tensor)]
        held = [Held(each, path) for path, each in found if isinstance(each, nn.Module)]
        held += held_by(func, () if self._flat else (*self._arguments, *kwargs.values()))

        self._grads = GradFields()
        cleanup.callback(self._undo_state)
        generators = [leaf for _, leaf in found if isinstance(leaf, Generator)]
        self.random = RandomState({each.device for _, each in given}, generators)
        self._ids: set[int] = set()  # of the tensors that were given, and of their stand-ins
        self._argument_ids = {id(each) for _, each in given}
        modules = [each for each in held if isinstance(each.thing, nn.Module)]
        self.modules = Modules(modules, self._argument_ids, self._grads)
        self._grads.keep([each.thing for each in held if isinstance(each.thing, Tensor)])

        self.paths: list[str] = []
        self.tensors: list[Tensor] = []  # what the function gets
        self.variables: list[int] = []  # the slots that are differentiated
        self.kept: dict[int, Kept] = {}  # for each strided slot
        self.forms: dict[int, Form] = {}  # for each other variable
        self.overwritten: list[int] = []  # variables that forward writes to, unseen by autograd
        self.functions: set[type] = set()  # the custom Functions behind the outputs
        self.argument_count = len(given)
        self.parameter_slots = range(len(given), len(given))
        self._given: list[Tensor] = []
        self._weights: list[Weight] = []
        self._restless: list[int] = []  # parameters that every forward writes to
        self._accumulates = self._weights_have_moved = False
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
        is_stale |= self._keep_reached_results(result)
        if self._weights and (self.modules.is_volatile or self._weights_have_moved):
            result = self.call(self.tensors)
            self._restless = [s for s in self.parameter_slots if self._has_changed(s)]
        return self.call(self.tensors) if is_stale else result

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
        cotangents: Sequence[Tensor | None],
        tensors: Sequence[Tensor],
        slots: Sequence[int],
        **options: Any,
    ) -> Sequence[Tensor | None]:
        """For each slot, the gradient of outputs that were computed from `tensors`."""
        __tracebackhide__ = True
        used = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        if not used or not slots:
            return [None] * len(slots)
        # Beside a substitute, a closure may still hold the original: both shares count.
        replaced = [slot for slot in slots if tensors[slot] is not self.tensors[slot]]
        targets = [tensors[slot] for slot in slots] + [self.tensors[slot] for slot in replaced]
        outputs, cotangents = zip(*used, strict=True)
        found: Sequence[Tensor | None]
        with self._parameters_from(tensors):  # a checkpoint runs its modules again
            if self._accumulates and not options:
                found = accumulated(outputs, targets, cotangents)
            else:
                found = torch.autograd.grad(
                    outputs, targets, cotangents, retain_graph=True, allow_unused=True, **options
                )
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

    def values(self, slot: int) -> Tensor:
        """What a variable held at the start, as a strided tensor. Never write to it."""
        return self.forms[slot].values if slot in self.forms else self.kept[slot].values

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
        if not self._weights:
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

    def _has_changed(self, slot: int) -> bool:
        kept = self.kept.get(slot)
        return kept is not None and (kept.has_changed() or kept.is_displaced())

    def _add_slots(self, given: Sequence[tuple[str, Tensor]]) -> bool:
        """Returns whether the function must be called again, since some tensor was replaced."""
        slots = range(len(self.tensors), len(self.tensors) + len(given))
        self._grads.keep([tensor for _, tensor in given])
        for slot, (path, tensor) in zip(slots, given, strict=True):
            is_variable = tensor.requires_grad and is_float(tensor)
            self.paths.append(path)
            self._given.append(tensor)
            self.tensors.append(self._stand_in(slot, tensor, is_variable))
            self._ids.update((id(tensor), id(self.tensors[slot])))
            if is_variable:
                self.variables.append(slot)
        has_moved = bool(slots) and self._separate_memory(slots)
        kept = {slot: Kept(self.tensors[slot]) for slot in slots if is_strided(self.tensors[slot])}
        self.kept |= kept
        self._cleanup.callback(lambda: [each.put_back() for each in kept.values()])
        return has_moved or any(self.tensors[slot] is not self._given[slot] for slot in slots)

    def _stand_in(self, slot: int, tensor: Tensor, is_variable: bool) -> Tensor:
        if is_variable and not is_strided(tensor):
            self.forms[slot] = Form(tensor.detach(), self.masked)
        if tensor.is_inference() or slot in self.forms:
            return dressed_as(tensor, tensor.detach().clone().requires_grad_(tensor.requires_grad))
        if not is_variable or (tensor.is_leaf and id(tensor) not in self._ids):
            return tensor
        return dressed_as(tensor, tensor.detach().requires_grad_())

    def _separate_memory(self, slots: range) -> bool:
        """Move each new variable that shares an element. Constants and earlier slots stay."""
        movable = [slot for slot in self.variables if slot in slots and slot not in self.forms]
        folded = [slot for slot in movable if overlaps_itself(self.tensors[slot])]
        for slot in folded:
            self._move(self.tensors[slot], self.tensors[slot].detach().contiguous())
        if len(self.tensors) == 1:
            return bool(folded)
        last = [self.tensors[slot] for slot in movable]
        ids = set(map(id, last))
        first = [each for each in self.tensors if id(each) not in ids and is_strided(each)]
        shared = [last[n - len(first)] for n in overlapping(first + last) if n >= len(first)]
        for tensor in shared:
            self._move(tensor, copy_with_strides(tensor.detach()))
        return bool(folded or shared)

    def _move(self, tensor: Tensor, memory: Tensor) -> None:
        self._cleanup.callback(setattr, tensor, "data", tensor.data)
        tensor.data = memory

    def _keep_reached_results(self, result: Any) -> bool:
        """Give up the stand-in of a computed input that the function reaches by itself."""
        computed = {
            edge_of(self._given[slot]): slot
            for slot in reversed(self.variables)
            if not self._given[slot].is_leaf and slot not in self.forms
        }
        if not computed:
            return False
        reached = computed.keys() & set(edges_behind(tree.tensors_in(result, "").values()))
        for node, number in reached:
            slot = computed[node, number]
            self._move(self._given[slot], self.kept[slot].memory)
            self.tensors[slot] = self._given[slot]
            # Its gradient must not flow on to the inputs that it was computed from.
            self._cleanup.callback(node.register_prehook(_dropping(number)).remove)
        return bool(reached)

    def _undo_state(self) -> None:
        if hasattr(self, "modules"):  # unless the check was interrupted before it had looked
            self.modules.rewind()
            self.random.reset()
        self._grads.restore()
        torch.clear_autocast_cache()


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that a function may write to, and through which gradients flow."""
    return [with_attributes(each, copy_with_strides(each)) for each in tensors]


def _dropping(number: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return lambda grads: tuple(
        torch.zeros_like(grad) if position == number and grad is not None else grad
        for position, grad in enumerate(grads)
    )
