"""Attention by the C++ kernel, in float32, with no window in reach, no cap and no sinks."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from afterword.model.backends.cpu.library import call, has_kernels
from afterword.model.backends.reference.attention import PackedAttention
from afterword.model.border import AutogradContext
from afterword.model.layers.attention import AttentionLayer
from afterword.model.packing import PackedBatch, Span

_LANES = 32  # as in attention.cpp


def fits_kernels(layer: AttentionLayer, key: Tensor, value: Tensor) -> bool:
    """Whether the attention kernels take heads of this width and type."""
    fits = key.shape == value.shape and key.shape[-1] % _LANES == 0 and layer.scale > 0
    return fits and key.dtype == torch.float32 and has_kernels(key.dtype)


def has_kernel(layer: AttentionLayer, key: Tensor, value: Tensor, reach: int) -> bool:
    """Whether this kernel computes the layer's attention, over at most `reach` keys a query."""
    is_simple = not layer.needs_scores and reach <= (layer.window or reach)
    return is_simple and fits_kernels(layer, key, value)


def tiled(segments: Iterable[tuple[Span, Sequence[Span]]]) -> tuple[Tensor, Tensor, int]:
    """Plan the kernel's work, from spans of queries, each with the keys that end with its own."""
    tiles: list[tuple[int, ...]] = []
    spans: list[Span] = []
    for (start, length), keys in segments:
        before = sum(count for _, count in keys) - length
        for offset in range(0, length, _LANES):
            count = min(_LANES, length - offset)
            tiles.append((start + offset, count, len(spans), before + offset + count))
        spans += keys
    return torch.tensor(tiles), torch.tensor(spans), len(tiles)


class CpuPackedAttention(PackedAttention):
    def __init__(self, batch: PackedBatch, device: torch.device, block_tokens: int) -> None:
        super().__init__(batch, device, block_tokens)
        self._reach = max(batch.positions) + 1

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not has_kernel(layer, key, value, self._reach):
            return super()._attend(layer, query, key, value)
        parts = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        return _Attend.apply(*parts, self._tiles, layer.scale)

    @cached_property
    def _tiles(self) -> tuple[Tensor, Tensor, int]:
        return tiled(((x.start, x.length), x.spans) for x in self.batch.segments)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tiles: tuple[Tensor, Tensor, int],
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan = *tiles, query.shape[2], *key.shape[2:], scale
        output = torch.empty_like(query)
        call("attend", query, key, value, output, key.shape[3], key[0, 0].numel(), *ctx.plan)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad_query, by_query_head = torch.empty_like(query), [torch.zeros_like(query) for _ in "kv"]
        tensors = query, key, value, grad.contiguous(), grad_query, *by_query_head
        call("attend_backward", *tensors, *ctx.plan)
        grad_key, grad_value = (x.unflatten(2, (key.shape[2], -1)).sum(3) for x in by_query_head)
        return grad_query, grad_key, grad_value, None, None
