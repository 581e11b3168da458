"""The user's function with its arguments, made safe to call again and again."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gradconf.function import tree
from gradconf.function.graph import edge_of, edges_behind
from gradconf.function.layouts import SparseForm, copy_with_strides, overlaps_itself, storage_of
from gradconf.function.space import is_float
from gradconf.function.state import AmbientState, put_back


class Binding:
    """Lists every tensor of a call, such that each one can be varied alone.

    The user's own tensors are kept wherever possible, since a function may also reach them
    through a closure. `cleanup` undoes whatever is done to them.
    """

    evaluations = 0  # calls of the function so far
    has_gradient: bool | None = None  # set where the outputs are a function's gradients

    def __init__(
        self,
        func: Callable[..., Any],
        inputs: Any,
        cleanup: ExitStack,
        *,
        masked: bool,
        parameters: bool,
    ) -> None:
        self.func = func
        self.masked = masked
        self._cleanup = cleanup
        spread = isinstance(inputs, tuple | list)
        self._arguments = tuple(inputs) if spread else (inputs,)
        self._flat = all(isinstance(each, Tensor) for each in self._arguments)
        found = list(tree.find(inputs, "inputs"))
        given = [(path, leaf) for path, leaf in found if isinstance(leaf, Tensor)]
        self.argument_count = len(given)

        owner = getattr(func, "__self__", func)
        module = owner if isinstance(owner, nn.Module) else None
        self._parameter_names: list[str] = []
        if parameters and isinstance(func, nn.Module):
            if any(map(nn.parameter.is_lazy, func.parameters())):
                with torch.random.fork_rng(devices=()):
                    func(*self._arguments)  # its first call creates them
            passed = {id(tensor) for _, tensor in given}
            for name, parameter in func.named_parameters():
                if parameter.requires_grad and id(parameter) not in passed:
                    self._parameter_names.append(name)
                    given.append((f"func.{name}", parameter))

        self.paths = [path for path, _ in given]
        self.parameter_slots = range(self.argument_count, len(given))
        self._given = [tensor for _, tensor in given]
        self.variables = [
            slot for slot, each in enumerate(self._given) if each.requires_grad and is_float(each)
        ]
        generators = [leaf for _, leaf in found if not isinstance(leaf, Tensor)]
        self.ambient = AmbientState({each.device for each in self._given}, generators, module)
        cleanup.callback(self.ambient.reset)

        self.sparse: dict[int, SparseForm] = {}
        self.tensors = [self._stand_in(slot) for slot in range(len(given))]
        self._separate_memory()
        self.saved = {
            slot: tensor.detach().clone()
            for slot, tensor in enumerate(self.tensors)
            if tensor.layout == torch.strided
        }
        cleanup.callback(self.restore)
        self.in_place = False

    def first_call(self) -> Any:
        """Call the function as the user would, and learn how it treats its arguments."""
        __tracebackhide__ = True
        if not self.variables:
            raise ValueError(
                "gradcheck expects at least one input tensor to require gradient, "
                "but none of them have requires_grad=True."
            )
        try:
            result = self.call(self.tensors)
        except RuntimeError as error:
            if "leaf Variable" not in str(error):
                raise
            self.in_place = True
        if self.restore() or self.in_place:
            self.in_place = True
            result = self.call(self.tensors)
        return self.call(self.tensors) if self._keep_reached_results(result) else result

    def call(self, tensors: Sequence[Tensor]) -> Any:
        """Call the function with these tensors in its slots."""
        __tracebackhide__ = True
        self.ambient.reset()
        self.evaluations += 1
        count = self.argument_count
        passed = [*map(copy_with_strides, tensors[:count])] if self.in_place else tensors[:count]
        arguments = passed if self._flat else tree.replace(self._arguments, iter(passed))
        replaced = any(tensors[slot] is not self._given[slot] for slot in self.parameter_slots)
        # A scripted module refuses other parameters: it keeps its own, as a closure would.
        if replaced and not isinstance(self.func, torch.jit.ScriptModule):
            assert isinstance(self.func, nn.Module)
            values = dict(zip(self._parameter_names, tensors[count:], strict=True))
            return torch.func.functional_call(self.func, values, tuple(arguments))
        return self.func(*arguments)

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
        if not used:
            return [None] * len(slots)
        # Beside a substitute, a closure may still hold the original: both shares count.
        replaced = [slot for slot in slots if tensors[slot] is not self.tensors[slot]]
        targets = [tensors[slot] for slot in slots] + [self.tensors[slot] for slot in replaced]
        outputs, cotangents = zip(*used, strict=True)
        found = torch.autograd.grad(
            outputs, targets, cotangents, retain_graph=True, allow_unused=True, **options
        )
        total: dict[int, Tensor] = {}
        for slot, gradient in zip((*slots, *replaced), found, strict=True):
            if gradient is not None:
                total[slot] = total[slot] + gradient if slot in total else gradient
        return [total.get(slot) for slot in slots]

    def strided(self, output: Tensor) -> Tensor:
        if output.layout == torch.strided:
            return output
        return output.to_dense(masked_grad=self.masked)

    def restore(self) -> list[int]:
        """Put every tensor's values back, and return the slots that had changed."""
        return [slot for slot, saved in self.saved.items() if put_back(self.tensors[slot], saved)]

    def reached_directly(self, result: Any, slots: Sequence[int]) -> list[int]:
        """Of slots that were given substitutes, those whose originals `result` depends on."""
        edges = set(edges_behind(tree.tensors_in(result, "").values()))
        return [slot for slot in slots if edges and edge_of(self.tensors[slot]) in edges]

    def _stand_in(self, slot: int) -> Tensor:
        tensor = self._given[slot]
        if tensor.is_inference():
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if slot not in self.variables:
            return tensor
        if tensor.layout != torch.strided:
            self.sparse[slot] = SparseForm(tensor.detach(), self.masked)
            return tensor.detach().clone().requires_grad_()
        if tensor.is_leaf and not any(tensor is earlier for earlier in self._given[:slot]):
            return tensor
        return same_kind(tensor, tensor.detach().requires_grad_())

    def _separate_memory(self) -> None:
        strided = {id(each): each for each in self.tensors if each.layout == torch.strided}
        users = Counter(map(storage_of, strided.values())) if len(strided) > 1 else Counter()
        for slot in reversed(self.variables):  # the first to be given keeps its memory
            tensor = self.tensors[slot]
            if slot in self.sparse:
                continue
            if overlaps_itself(tensor):
                self._move(tensor, tensor.detach().contiguous())
            elif users and users[storage := storage_of(tensor)] > 1 and storage:
                users[storage] -= 1
                self._move(tensor, copy_with_strides(tensor.detach()))

    def _move(self, tensor: Tensor, memory: Tensor) -> None:
        self._cleanup.callback(setattr, tensor, "data", tensor.data)
        tensor.data = memory

    def _keep_reached_results(self, result: Any) -> bool:
        """Give up the stand-in of a computed input that the function reaches by itself."""
        computed = {
            edge_of(self._given[slot]): slot
            for slot in reversed(self.variables)
            if not self._given[slot].is_leaf and slot not in self.sparse
        }
        if not computed:
            return False
        reached = computed.keys() & set(edges_behind(tree.tensors_in(result, "").values()))
        for node, number in reached:
            slot = computed[node, number]
            self._move(self._given[slot], self.tensors[slot].data)
            self.tensors[slot] = self._given[slot]
            # Its gradient must not flow on to the inputs that it was computed from.
            self._cleanup.callback(node.register_prehook(_dropping(number)).remove)
        return bool(reached)


def same_kind(original: Tensor, substitute: Tensor) -> Tensor:
    """A function may put an argument into a module, which registers only a `Parameter`."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(substitute, substitute.requires_grad)
    return substitute


def _dropping(number: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return lambda grads: tuple(
        torch.zeros_like(grad) if position == number and grad is not None else grad
        for position, grad in enumerate(grads)
    )
