"""Plug a back end's attention into transformers' own model code."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "afterword"


class NoFastPath(Exception):
    """The model does something that the fast path does not reproduce."""


@dataclass(frozen=True)
class AttentionLayer:
    """How one attention layer scores its keys."""

    module: nn.Module
    scale: float
    cap: float | None
    window: int | None


class Attention(Protocol):
    """Attention for one forward pass, which knows the keys that each query sees.

    It reaches the model's layers as a forward argument, not as a global.
    """

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[B, heads, T, d] in; [B, T, heads, d] out."""


def sliding_windows(config: Any) -> list[int | None]:
    """Read each layer's sliding window from the config, as a short probe cannot see it."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise NoFastPath(f"it has layers of type {min(others)!r}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    afterword_attention: Attention,
    afterword_windows: list[int | None],
    afterword_dtype: torch.dtype,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NoFastPath("its attention has a bias of its own")
    index: Any = module.layer_idx if any(afterword_windows) else 0
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionLayer(module, float(scale), softcap, afterword_windows[index])
    query, key, value = (part.to(afterword_dtype) for part in (query, key, value))
    with torch.autocast(value.device.type, enabled=False):
        return afterword_attention.attend(layer, query, key, value), None


AttentionInterface.register(IMPLEMENTATION, _attention)
