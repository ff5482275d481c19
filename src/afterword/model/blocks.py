"""Find a model's layers, whatever its family calls them."""

from typing import Any

from torch import nn

from afterword.errors import UsageError


def blocks_of(network: nn.Module, purpose: str) -> list[Any]:
    """Return the transformer blocks: the list of modules that holds the most weights."""
    lists = [module for module in network.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise UsageError(f"{purpose} needs a model that keeps its layers in an nn.ModuleList.")
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))
