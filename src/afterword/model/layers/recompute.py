"""Tensors that are so cheap to compute again that the backward pass need not keep them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Recompute(NamedTuple):
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # which the backward pass keeps anyway


def recomputable(tensor: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Note on `tensor` that it equals `function(*inputs)`."""
    if tensor.requires_grad:
        vars(tensor)["afterword_recompute"] = tensor._version, Recompute(function, inputs)
    return tensor


def recompute_of(tensor: Tensor) -> Recompute | None:
    """Return how to compute `tensor` again, unless it has been changed in place since."""
    version, recompute = vars(tensor).get("afterword_recompute", (None, None))
    return recompute if recompute and version == tensor._version else None
