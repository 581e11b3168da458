"""Questions about autograd graphs."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]


def edge_of(tensor: Tensor) -> Edge:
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


def custom_nodes(outputs: Iterable[Tensor]) -> set[Any]:
    """The nodes behind `outputs` whose backward is an `autograd.Function`'s."""
    return {node for node, _ in edges_behind(outputs) if hasattr(node, "_forward_cls")}
