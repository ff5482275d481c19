"""Attention over a stream, plugged into transformers' own model code."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from afterword.policy.kernels import attention as kernel
from afterword.policy.stream import Block, Stream

IMPLEMENTATION = "afterword"
HIDDEN = -1e30  # added to a masked score; finite, so that a fully masked row is not NaN


class NoFastPath(Exception):
    """The model does something that the fast path does not reproduce."""


@dataclass(frozen=True)
class Layer:
    """How one attention layer scores its keys."""

    module: nn.Module
    scale: float
    cap: float | None
    window: int | None

    def has_kernel(self, key: Tensor, value: Tensor, reach: int) -> bool:
        """`reach` is the most keys that a query could see."""
        is_simple = self.cap is None and reach <= (self.window or reach) and self.scale > 0
        return is_simple and kernel.fits(key, value)


class Layout(Protocol):
    """Which keys each query sees. It reaches the attention function as a forward argument."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[B, heads, T, d] in; [B, T, heads, d] out."""


class StreamLayout:
    def __init__(self, stream: Stream, device: torch.device) -> None:
        self.blocks = stream.blocks
        self.lengths = [block.length for block in stream.blocks]
        self.positions = torch.tensor(stream.positions, device=device)
        self._masks: dict[tuple[int, int | None], Tensor] = {}  # shared by all layers
        self._reach = max(stream.positions) + 1

    @cached_property
    def _tiles(self) -> Tensor:
        return kernel.tiles_of(self.blocks)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if key.shape[::2] != (1, len(self.positions)) or query.shape[::2] != key.shape[::2]:
            raise NoFastPath("its attention does not have one key for each token")
        if layer.has_kernel(key, value, self._reach):
            return kernel.attend(query, key, value, self._tiles, layer.scale)
        # One split has one backward; a slice for each block would fill a whole gradient each.
        queries, keys, values = (part.split(self.lengths, dim=2) for part in (query, key, value))
        outputs = []
        for index, block in enumerate(self.blocks):
            seen = (*block.context, index)
            key, value = (torch.cat([part[i] for i in seen], dim=2) for part in (keys, values))
            outputs.append(self._attend(layer, block, queries[index], key, value).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _attend(
        self, layer: Layer, block: Block, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        own, total = query.shape[2], key.shape[2]
        window = layer.window if layer.window and layer.window < total else None
        if layer.cap is not None:
            mask = self._mask(block, window, query.dtype)
            return attend_by_hand(layer, query, key, value, mask)[0]
        options: dict[str, Any] = {"scale": layer.scale, "enable_gqa": True}
        if len(block.segment_lengths) == 1 and window is None and total <= 2 * own:
            # Dummy queries for a short context cost less than a mask that grows as length squared.
            query = F.pad(query, (0, 0, total - own, 0))
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)
            return output[:, :, total - own :]
        mask = self._mask(block, window, query.dtype)
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    def _mask(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor:
        if (block.start, window) not in self._masks:
            own = self.positions[block.start : block.start + block.length]
            context = torch.arange(sum(self.lengths[i] for i in block.context), device=own.device)
            lengths = torch.tensor(block.segment_lengths)
            segment = torch.repeat_interleave(lengths).to(own.device)
            distance = own[:, None] - torch.cat([context, own])
            visible = F.pad(segment[:, None] == segment, (len(context), 0), value=True)
            visible &= distance >= 0
            if window is not None:
                visible &= distance < window
            self._masks[block.start, window] = torch.where(visible, 0.0, HIDDEN).to(dtype)
        return self._masks[block.start, window]


def attend_by_hand(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attention and the log of its normaliser, where no fused kernel gives what we need."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * layer.scale
    if layer.cap is not None:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def sliding_windows(config: Any) -> list[int | None]:
    """Each layer's window. A short probe cannot see these, so they come from the config."""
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
    afterword_layout: Layout,
    afterword_windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NoFastPath("its attention has a bias of its own")
    index: Any = module.layer_idx if any(afterword_windows) else 0
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(module, float(scale), softcap, afterword_windows[index])
    # On a CPU, attention is no faster in bfloat16, so it may as well be precise.
    dtype = torch.promote_types(value.dtype, torch.float32) if value.is_cpu else value.dtype
    with torch.autocast(value.device.type, enabled=False):
        output = afterword_layout.attend(layer, query.to(dtype), key.to(dtype), value.to(dtype))
    return output, None


AttentionInterface.register(IMPLEMENTATION, _attention)
