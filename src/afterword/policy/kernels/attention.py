"""Attention over a stream, in float32, with no window and no cap."""

from typing import Any

import torch
from torch import Tensor

from afterword.policy.kernels.library import call, serve
from afterword.policy.stream import Block

_LANES = 32  # as in attention.cpp


def fits(key: Tensor, value: Tensor) -> bool:
    return key.shape == value.shape and key.shape[-1] % _LANES == 0 and serve(key)


def tiles_of(blocks: list[Block]) -> Tensor:
    """A row for each `Tile` of attention.cpp: its queries, then three spans of keys."""
    tiles = []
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


def attend(query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, scale: float) -> Tensor:
    """[1, heads, T, d] in; [1, T, heads, d] out."""
    parts = (part.transpose(1, 2).contiguous() for part in (query, key, value))
    return _Attend.apply(*parts, tiles, scale)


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
        to_query, by_query_head = torch.empty_like(query), [torch.zeros_like(query) for _ in "kv"]
        call(
            "attend_back", query, key, value, grad.contiguous(), to_query, *by_query_head, *ctx.plan
        )
        to_key, to_value = (x.unflatten(2, (key.shape[2], -1)).sum(3) for x in by_query_head)
        return to_query, to_key, to_value, None, None
