"""Questions about autograd graphs."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def edges_behind(outputs: Iterable[Tensor]) -> Iterator[Edge]:
    """Every edge that a backward pass from `outputs` can reach."""
    waiting = [edge_of(output) for output in outputs if output.requires_grad]
    seen = set(waiting)
    while waiting:
        edge = waiting.pop()
        yield edge
        for following in edge[0].next_functions:
            if following[0] is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


class Graph:
    """What lies behind some outputs."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        nodes = dict.fromkeys(node for node, _ in edges_behind(outputs))
        self.custom_nodes = [node for node in nodes if hasattr(node, "_forward_cls")]
        self.leaves: list[Tensor] = [
            node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"
        ]


def function_of(node: Any) -> Any:
    """The `autograd.Function` of a custom node."""
    return node._forward_cls


def operator_name(function: type) -> str:
    """A `custom_op` runs as a Function that torch generates, and names after it."""
    name = function.__name__
    plain = name.removeprefix("GeneratedBackwardFor_")
    return name if plain == name else plain.removesuffix("_default")
