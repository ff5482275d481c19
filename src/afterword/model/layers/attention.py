"""Plug a back end's attention into transformers' own model code."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from afterword.model.border import Config
from afterword.model.patches.config import register_attention

_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}
_OTHER_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}


class NoFastPath(Exception):
    """The model does something that the fast path does not reproduce."""


@dataclass(frozen=True)
class AttentionLayer:
    """How one attention layer scores its keys."""

    module: nn.Module
    scale: float
    cap: float | None
    window: int | None
    sinks: Tensor | None = None  # for each head, a score that takes a share and has no value

    @property
    def needs_scores(self) -> bool:
        """Whether it does more with its scores than torch's fused attention can."""
        return self.cap is not None or self.sinks is not None


class Attention(Protocol):
    """Attention for one forward pass, which knows the keys that each query sees.

    It reaches the model's layers as a forward argument, not as a global.
    """

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend with [B, heads, T, d], and return [B, T, heads, d]."""


class Unbatched:
    """Lets attention over a packed batch serve a batch of rows, as if they stood end to end."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(query) == 1:
            return self.attention.attend(layer, query, key, value)
        parts = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (query, key, value))
        return self.attention.attend(layer, *parts)[0].unflatten(0, (len(query), -1))


def is_recurrent(config: Config) -> bool:
    """Whether some layer carries a state from token to token."""
    return bool(set(getattr(config, "layer_types", None) or ()) & _RECURRENT_LAYERS)


def sliding_windows(config: Config) -> list[int | None]:
    """Read each layer's sliding window from the config, as a short probe cannot see it."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    if others := set(kinds) - _OTHER_LAYERS - _RECURRENT_LAYERS:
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
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Answer a layer's call, in transformers' signature, by the `Attention` of the pass."""
    if attention_mask is not None:
        raise NoFastPath("its attention has a bias of its own")
    index = getattr(module, "layer_idx", None) if any(afterword_windows) else 0
    if index is None:
        raise NoFastPath("its attention does not say which layer it is")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionLayer(module, float(scale), softcap, afterword_windows[index], s_aux)
    query, key, value = (part.to(afterword_dtype) for part in (query, key, value))
    with torch.autocast(value.device.type, enabled=False):
        return afterword_attention.attend(layer, query, key, value), None


register_attention(_attention)
