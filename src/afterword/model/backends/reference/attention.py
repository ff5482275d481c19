"""Attention over a packed batch, by torch's own attention and masks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from afterword.model.attention import AttentionLayer, NoFastPath
from afterword.model.packing import Block, PackedBatch

MASKED = -1e30  # added to a masked score; finite, so that a fully masked query is not NaN


class PackedAttention:
    """An `Attention` in which each token sees its ancestors, a block of tokens at a time."""

    def __init__(self, batch: PackedBatch, device: torch.device) -> None:
        self.batch, self.blocks = batch, batch.blocks
        self.lengths = [block.length for block in batch.blocks]
        self.positions = torch.tensor(batch.positions, device=device)
        self._masks: dict[tuple[int, int | None], Tensor] = {}  # shared by all layers

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if key.shape[::2] != (1, len(self.positions)) or query.shape[::2] != key.shape[::2]:
            raise NoFastPath("its attention does not have one key for each token")
        return self._attend(layer, query, key, value)

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # One split has one backward; a slice for each block would fill a whole gradient each.
        queries, keys, values = (part.split(self.lengths, dim=2) for part in (query, key, value))
        outputs = []
        for index, block in enumerate(self.blocks):
            seen = (*block.context, index)
            key, value = (torch.cat([part[i] for i in seen], dim=2) for part in (keys, values))
            output = self._attend_block(layer, block, queries[index], key, value)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _attend_block(
        self, layer: AttentionLayer, block: Block, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        own, total = query.shape[2], key.shape[2]
        window = layer.window if layer.window and layer.window < total else None
        if layer.needs_scores:
            mask = self._mask(block, window, query.dtype)
            return eager_attention(layer, query, key, value, mask)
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
            self._masks[block.start, window] = torch.where(visible, 0.0, MASKED).to(dtype)
        return self._masks[block.start, window]


def eager_attention(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    """Compute attention from the whole matrix of scores. All are [B, heads, T, d]."""

    def grouped(tensor: Tensor) -> Tensor:  # heads that share a key head, as its queries
        return tensor.reshape(len(key), key.shape[1], -1, tensor.shape[-1])

    # Qwen2.5's biases put scores in the thousands, where bfloat16 moves in steps of 8 or more.
    precise = torch.promote_types(query.dtype, torch.float32)
    scores = (grouped(query).to(precise) @ key.to(precise).mT).view(*query.shape[:3], -1)
    scores = scores * layer.scale
    if layer.cap is not None:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    scores = scores + mask
    weights = scores.softmax(-1)
    if layer.sinks is not None:
        weights = weights * (scores.logsumexp(-1) - layer.sinks[:, None]).sigmoid()[..., None]
    return (grouped(weights).to(value.dtype) @ value).view(*query.shape[:3], -1)
