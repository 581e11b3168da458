"""A function's backward pass as the function under test: the subject of `gradgradcheck`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradconf.function import tree
from gradconf.function.binding import Binding
from gradconf.function.draws import Draws
from gradconf.function.layouts import strided_with_gaps
from gradconf.function.space import Space, dense


class GradientBinding(Binding):
    """Maps the inputs and one cotangent for each output to the inputs' gradients."""

    def __init__(self, *args: Any, grad_outputs: Any, with_gaps: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._grad_outputs = grad_outputs
        self._with_gaps = with_gaps
        self._primals = list(self.variables)
        self._first_cotangent = len(self.tensors)
        self._picked: list[int] | None = None

    def first_call(self) -> Any:
        __tracebackhide__ = True
        outputs = list(tree.tensors_in(super().first_call(), "output").values())
        self._picked = [position for position, each in enumerate(outputs) if each.requires_grad]
        self.has_gradient = bool(self._picked)
        for path, cotangent in self._cotangents(outputs).items():
            slot = len(self.tensors)
            self.paths.append(path)
            self.tensors.append(cotangent)
            self.saved[slot] = cotangent.detach().clone()
            if cotangent.requires_grad:  # before the parameters, which stay last
                self.variables.insert(len(self.variables) - len(self.parameter_slots), slot)
        gradients = self.call(self.tensors)
        if not self.restore():
            return gradients
        self.in_place = True
        return self.call(self.tensors)

    def call(self, tensors: Sequence[Tensor]) -> Any:
        __tracebackhide__ = True
        if self._picked is None:
            return super().call(tensors)
        given, cotangents = tensors[: self._first_cotangent], tensors[self._first_cotangent :]
        for slot in self._primals:
            given[slot].requires_grad_()  # other checks pass detached tensors
        outputs = list(tree.tensors_in(super().call(given), "").values())
        if not self._picked:
            return tree.Named()
        gradients = self.gradients(
            [self.strided(outputs[position]) for position in self._picked],
            [each.clone() for each in cotangents] if self.in_place else cotangents,
            given,
            self._primals,
            create_graph=True,
        )
        paths = [f"grad({self.paths[slot]})" for slot in self._primals]
        return tree.Named(zip(paths, gradients, strict=True))

    def _cotangents(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        assert self._picked is not None
        wanted = [outputs[position] for position in self._picked]
        if self._grad_outputs is None:
            paths = [f"grad_outputs[{position}]" for position in range(len(wanted))]
            space = Space(paths, wanted, self.tensors[self._primals[0]].device)
            drawn = Draws(space.device, stream=1).tensors(space)
            laid_out = map(strided_with_gaps, drawn) if self._with_gaps else drawn
            return {p: t.detach().requires_grad_() for p, t in zip(paths, laid_out, strict=True)}
        given = list(tree.tensors_in(self._grad_outputs, "grad_outputs").items())
        if len(given) == len(outputs):
            given = [given[position] for position in self._picked]
        if [each.shape for _, each in given] != [each.shape for each in wanted]:
            raise ValueError(
                f"grad_outputs has the shapes {[tuple(each.shape) for _, each in given]}, but the "
                f"differentiable outputs have {[tuple(each.shape) for each in wanted]}"
            )
        with torch.no_grad():
            return {p: dense(t).clone().requires_grad_(t.requires_grad) for p, t in given}
