"""Attention over a packed batch by the C++ kernel, in float32, with no window and no cap."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from afterword.model.attention import AttentionLayer
from afterword.model.backends.cpu.library import call, has_kernels
from afterword.model.backends.reference.attention import PackedAttention
from afterword.model.packing import PackedBatch

_LANES = 32  # as in attention.cpp


def has_kernel(layer: AttentionLayer, key: Tensor, value: Tensor, reach: int) -> bool:
    """Whether the kernels compute this layer's attention, over at most `reach` keys a query."""
    is_simple = layer.cap is None and reach <= (layer.window or reach) and layer.scale > 0
    fits = key.shape == value.shape and key.shape[-1] % _LANES == 0
    return is_simple and fits and has_kernels(key.dtype)


class CpuPackedAttention(PackedAttention):
    def __init__(self, batch: PackedBatch, device: torch.device) -> None:
        super().__init__(batch, device)
        self._reach = max(batch.positions) + 1

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not has_kernel(layer, key, value, self._reach):
            return super()._attend(layer, query, key, value)
        parts = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        return _Attend.apply(*parts, self._tiles, layer.scale)

    @cached_property
    def _tiles(self) -> Tensor:
        """Each `Tile` of attention.cpp: its queries, then three spans of keys."""
        tiles, blocks = [], self.blocks
        for block in blocks:
            context = [(blocks[index].start, blocks[index].length) for index in block.context]
            context += [(0, 0)] * (2 - len(context))
            start = block.start
            for length in block.segment_lengths:
                for offset in range(0, length, _LANES):
                    count = min(_LANES, length - offset)
                    tiles.append([(start + offset, count), *context, (start, offset + count)])
                start += length
        return torch.tensor(tiles)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, scale: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan = tiles, len(tiles), query.shape[2], *key.shape[2:], scale
        output = torch.empty_like(query)
        call("attend", query, key, value, output, *ctx.plan)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad_query, by_query_head = torch.empty_like(query), [torch.zeros_like(query) for _ in "kv"]
        tensors = query, key, value, grad.contiguous(), grad_query, *by_query_head
        call("attend_backward", *tensors, *ctx.plan)
        grad_key, grad_value = (x.unflatten(2, (key.shape[2], -1)).sum(3) for x in by_query_head)
        return grad_query, grad_key, grad_value, None, None
