"""Tensors that take the place of the user's, and must look like them to the function."""

from torch import Tensor, nn


def with_attributes(original: Tensor, substitute: Tensor) -> Tensor:
    own = vars(substitute)  # a wrapper subclass keeps its contents here
    for name, value in vars(original).items():
        own.setdefault(name, value)
    return substitute


def dressed_as(original: Tensor, leaf: Tensor) -> Tensor:
    """A new leaf with the kind, the attributes and the gradient hooks of `original`."""
    if isinstance(original, nn.Parameter):  # a module registers nothing else
        kind = type(original) if type(leaf) is Tensor else None
        leaf = nn.Parameter(leaf, leaf.requires_grad)
        if kind is not None and kind is not nn.Parameter:
            leaf.__class__ = kind
    if leaf.requires_grad:
        for hook in (original._backward_hooks or {}).values():
            leaf.register_hook(hook)
    return with_attributes(original, leaf)
