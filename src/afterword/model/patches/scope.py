"""Replace attributes of a model's modules for a while, and put them back.

Private interfaces: torch's `Module._forward_hooks` and `_forward_pre_hooks`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn


class Patch(NamedTuple):
    owner: nn.Module
    name: str
    replacement: object


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """Set each attribute on its module alone, where it hides that of the module's class."""
    earlier: list[Patch] = []
    try:
        for owner, name, replacement in patches:
            earlier.append(Patch(owner, name, vars(owner).get(name)))
            vars(owner)[name] = replacement
        yield
    finally:
        for owner, name, value in reversed(earlier):
            if value is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


def idle_hook(*_: object) -> None:
    """Hold the place of a hook that is switched off."""


def has_hooks(module: nn.Module) -> bool:
    """Whether Python runs around this layer's forward pass, which a fused call would skip."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(hook is not idle_hook for hook in hooks)
