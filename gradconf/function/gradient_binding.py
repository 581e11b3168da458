"""A function's backward pass as the function under test: the subject of `gradgradcheck`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradconf.function import tree
from gradconf.function.binding import IN_PLACE_ON_A_LEAF, Binding, copies_of
from gradconf.function.draws import Draws
from gradconf.function.layouts import strided_with_gaps
from gradconf.function.space import Space, dense, is_strided, work_device


class GradientBinding(Binding):
    """Maps the inputs and one cotangent for each output to the inputs' gradients."""

    def __init__(self, *args: Any, grad_outputs: Any, with_gaps: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._grad_outputs = grad_outputs
        self._with_gaps = with_gaps
        self._primals: list[int] = []
        self._first_cotangent = 0
        self._picked: list[int] | None = None

    def first_call(self) -> Any:
        __tracebackhide__ = True
        outputs = list(tree.tensors_in(super().first_call(), "output").values())
        self._picked = [position for position, each in enumerate(outputs) if each.requires_grad]
        self.has_gradient = bool(self._picked)
        self._primals, self._first_cotangent = list(self.variables), len(self.tensors)
        self._add_slots(list(self._cotangents(outputs).items()))
        self.variables.sort(key=self.parameter_slots.__contains__)  # the parameters stay last
        try:
            gradients = self.call(self.tensors)
        except RuntimeError as error:
            if IN_PLACE_ON_A_LEAF not in str(error):
                raise
            self.in_place = True
        if self.restore() or self.in_place:
            self.in_place = True
            gradients = self.call(self.tensors)
        self._survey(gradients)
        return gradients

    def call(self, tensors: Sequence[Tensor], *, moved: bool = False) -> Any:
        __tracebackhide__ = True
        if self._picked is None:
            return super().call(tensors, moved=moved)
        given, cotangents = tensors[: self._first_cotangent], tensors[self._first_cotangent :]
        for slot in self._primals:
            given[slot].requires_grad_()  # other checks pass detached tensors
        outputs = list(tree.tensors_in(super().call(given, moved=moved), "").values())
        if not self._picked:
            return tree.Named()
        gradients = self.gradients(
            [self.strided(outputs[position]) for position in self._picked],
            copies_of(cotangents) if self.in_place else cotangents,
            given,
            self._primals,
            create_graph=True,
        )
        paths = [f"grad({self.paths[slot]})" for slot in self._primals]
        return tree.Named(zip(paths, gradients, strict=True))

    def _cotangents(self, outputs: list[Tensor]) -> dict[str, Tensor]:
        assert self._picked is not None
        wanted = [self.strided(outputs[position]) for position in self._picked]
        if self._grad_outputs is None:
            paths = [f"grad_outputs[{position}]" for position in range(len(wanted))]
            space = Space(paths, wanted, work_device(self.tensors[self._primals[0]].device, wanted))
            drawn = Draws(space.device, stream=1).tensors(space)
            laid_out = map(strided_with_gaps, drawn) if self._with_gaps else drawn
            return {p: t.detach().requires_grad_() for p, t in zip(paths, laid_out, strict=True)}
        given = list(tree.tensors_in(self._grad_outputs, "grad_outputs").items())
        if len(given) == len(outputs):
            given = [given[position] for position in self._picked]
        given = [(path, _strided(each)) for path, each in given]
        if [each.shape for _, each in given] != [each.shape for each in wanted]:
            raise ValueError(
                f"grad_outputs has the shapes {[tuple(each.shape) for _, each in given]}, but the "
                f"differentiable outputs have {[tuple(each.shape) for each in wanted]}"
            )
        return dict(given)


def _strided(tensor: Tensor) -> Tensor:
    if is_strided(tensor):
        return tensor  # in the user's own layout, which is what a backward may get wrong
    return dense(tensor).detach().requires_grad_(tensor.requires_grad)
