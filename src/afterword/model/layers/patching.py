"""Replace parts of a model for a while, and put them back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Patch(NamedTuple):
    owner: Any  # a layer, or the Python module that defines a model
    name: str
    replacement: Callable[..., Any]


@contextmanager
def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(owner).get(name)
    vars(owner)[name] = replacement
    try:
        yield
    finally:
        if earlier is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = earlier


def has_hooks(module: nn.Module) -> bool:
    """Whether Python runs around this layer's forward pass, which a fused call would skip."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
