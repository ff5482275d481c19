"""Attention over a packed batch, by torch's own attention and masks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from afterword.model.backends.transfers import upload
from afterword.model.layers.attention import AttentionLayer, NoFastPath
from afterword.model.packing import PackedBatch, Segment, Span

MASKED = -1e30  # added to a masked score; finite, so that a fully masked query is not NaN
MOST_SCORES = 2**21  # of one head at one time
# Not cuDNN's, which takes up to a second to plan each shape, and most of ours are new.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

MaskOf = Callable[[int, int], Tensor]  # of the queries start:stop, over the keys up to their last


@dataclass
class AttentionBlock:
    """Neighbouring segments that one attention call serves.

    Any ancestor of theirs that lies before the block is an ancestor of the first.
    """

    segments: list[Segment]

    @property
    def start(self) -> int:
        return self.segments[0].start

    @property
    def length(self) -> int:
        return self.segments[-1].stop - self.start

    @property
    def spans(self) -> tuple[Span, ...]:
        """Its keys, which end with its own tokens."""
        return *self.segments[0].context, (self.start, self.length)


class PackedAttention:
    """An `Attention` in which each token sees its ancestors, a block of tokens at a time."""

    def __init__(self, batch: PackedBatch, device: torch.device, block_tokens: int = 128) -> None:
        self.batch, self.block_tokens = batch, block_tokens
        self.positions = upload(batch.positions, device)
        self._masks: dict[tuple[int, int | None], Tensor] = {}  # shared by all layers

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if key.shape[::2] != (1, len(self.positions)) or query.shape[::2] != key.shape[::2]:
            raise NoFastPath("its attention does not have one key for each token")
        return self._attend(layer, query, key, value)

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # One split has one backward; a slice for each block would fill a whole gradient each.
        queries = query.split([block.length for block in self._blocks], dim=2)
        lengths, seen_by_block = self._pieces
        keys, values = (part.split(lengths, dim=2) for part in (key, value))
        outputs = []
        for block, own, seen in zip(self._blocks, queries, seen_by_block, strict=True):
            key, value = (torch.cat([part[i] for i in seen], dim=2) for part in (keys, values))
            outputs.append(self._attend_block(layer, block, own, key, value).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    @cached_property
    def _blocks(self) -> list[AttentionBlock]:
        blocks: list[AttentionBlock] = []
        for segment in self.batch.segments:
            if blocks and self._fits(blocks[-1], segment):
                blocks[-1].segments.append(segment)
            else:
                blocks.append(AttentionBlock([segment]))
        return blocks

    def _fits(self, block: AttentionBlock, segment: Segment) -> bool:
        """Whether the block has room for a segment, and not mostly keys that are hidden from it."""
        context, own_context = (self.batch.positions[x.start] for x in (block, segment))
        # Each block copies its context's keys, so a long context is worth a longer block.
        room = max(self.block_tokens, context // 2)
        return block.length + segment.length <= room and 2 * own_context >= context

    @cached_property
    def _pieces(self) -> tuple[list[int], list[list[int]]]:
        """Cut the keys wherever a block's begin or end: the pieces' lengths, and each block's."""
        spans = [span for block in self._blocks for span in block.spans]
        edges = sorted({edge for start, length in spans for edge in (start, start + length)})
        piece = {edge: index for index, edge in enumerate(edges)}
        seen = [
            [i for start, length in x.spans for i in range(piece[start], piece[start + length])]
            for x in self._blocks
        ]
        return [stop - start for start, stop in pairwise(edges)], seen

    def _attend_block(
        self,
        layer: AttentionLayer,
        block: AttentionBlock,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        own, total = query.shape[2], key.shape[2]
        window = layer.window if layer.window and layer.window < total else None
        is_causal = len(block.segments) == 1 and window is None
        if is_causal and not layer.needs_scores and total <= 2 * own:
            # Dummy queries for a short context cost less than a mask.
            query = F.pad(query, (0, 0, total - own, 0))
            return _fused_attention(layer, query, key, value, None)[:, :, total - own :]
        mask_of = partial(self._mask, block, window, query.dtype)
        return masked_attention(layer, query, key, value, mask_of)

    def _mask(
        self, block: AttentionBlock, window: int | None, dtype: torch.dtype, start: int, stop: int
    ) -> Tensor:
        is_whole = stop - start == block.length  # and so small enough to keep
        if is_whole and (block.start, window) in self._masks:
            return self._masks[block.start, window]
        *context, _ = block.spans
        spans = [*context, (block.start, stop)]
        keys = np.concatenate([np.arange(first, first + length) for first, length in spans])
        keys, ends = upload([keys, self.batch.ends[keys]], self.positions.device)
        queries = keys[start - stop :]
        related = (keys <= queries[:, None]) & (queries[:, None] < ends)
        mask = causal_mask(self.positions[queries], self.positions[keys], window, dtype, related)
        if is_whole:
            self._masks[block.start, window] = mask
        return mask


def causal_mask(
    queries: Tensor,
    keys: Tensor,
    window: int | None,
    dtype: torch.dtype,
    related: Tensor | None = None,
) -> Tensor:
    """Hide, by positions, the keys that come after their query or lie too far before it."""
    visible = keys <= queries[:, None]
    if window is not None:
        visible &= keys > queries[:, None] - window
    return torch.where(visible if related is None else visible & related, 0.0, MASKED).to(dtype)


def masked_attention(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask_of: MaskOf
) -> Tensor:
    """Attend in tiles of queries, which stand at the end of the keys. All are [B, heads, T, d].

    The backward pass makes scores and a tile's mask again, so memory is linear in the tokens.
    """
    own, total = query.shape[2], key.shape[2]
    size = max(1, MOST_SCORES // total)
    attend = eager_attention if layer.needs_scores else _fused_attention

    def tile(start: int, queries: Tensor) -> Tensor:
        stop = start + queries.shape[2]
        keys, values = (part[:, :, : total - own + stop] for part in (key, value))
        return attend(layer, queries, keys, values, mask_of(start, stop))

    run: Callable[[int, Tensor], Tensor] = tile
    if torch.is_grad_enabled() and (layer.needs_scores or own > size):
        run = partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([run(size * i, part) for i, part in enumerate(query.split(size, 2))], dim=2)


def _fused_attention(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Run torch's attention, which is causal without a mask."""
    # On CUDA, `enable_gqa` with a mask or in float32 would choose the kernel that holds all scores.
    group = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    with sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=layer.scale
        )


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
