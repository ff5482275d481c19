"""Tensors that are so cheap to make again that the backward pass need not keep them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    sources: tuple[Tensor, ...]  # which the backward pass keeps anyway


def with_recipe(tensor: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    if tensor.requires_grad:
        vars(tensor)["afterword_recipe"] = tensor._version, Recipe(make, sources)
    return tensor


def recipe_of(tensor: Tensor) -> Recipe | None:
    """None too if the tensor has been changed in place since."""
    version, recipe = vars(tensor).get("afterword_recipe", (None, None))
    return recipe if recipe and version == tensor._version else None
