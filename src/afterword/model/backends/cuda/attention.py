"""Attention over a packed batch by the Triton kernels, which need no mask."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from afterword.model.backends.cuda import attention_kernels as kernels
from afterword.model.backends.reference.attention import PackedAttention
from afterword.model.backends.transfers import upload
from afterword.model.border import AutogradContext
from afterword.model.layers.attention import AttentionLayer
from afterword.model.packing import PackedBatch


class Visits(NamedTuple):
    """For each tile, the tiles that it meets: `tiles[starts[own] : starts[own + 1]]`."""

    starts: Tensor
    tiles: Tensor


def kernel_constants(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor
) -> dict[str, Any]:
    """What an attention kernel is compiled for. The tensors end in [heads, d]."""
    # A tile of keys and one of values, twice over, must fit the 99 KB of a consumer card's SM.
    vector_bytes = max(key.shape[-1], value.shape[-1]) * key.element_size()
    tile = 64 if vector_bytes <= 256 else 32 if vector_bytes <= 512 else 16
    return {
        "HEADS": query.shape[-2],
        "KEY_HEADS": key.shape[-2],
        "KEY_WIDTH": key.shape[-1],
        "VALUE_WIDTH": value.shape[-1],
        "CAP": None if layer.cap is None else float(layer.cap),
        "WINDOW": layer.window,
        "TILE": 16 if key.dtype == torch.float32 else tile,
        "num_stages": 2,
    }


def sink_arguments(sinks: Tensor | None, unread: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Return a kernel's arguments for the sinks. Without any, it is given some other tensor."""
    return unread if sinks is None else sinks, {"HAS_SINKS": sinks is not None}


class TritonPackedAttention(PackedAttention):
    def __init__(self, batch: PackedBatch, device: torch.device) -> None:
        super().__init__(batch, device)
        self._visits: dict[tuple[int, int | None], tuple[Visits, Visits]] = {}

    def _attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
        constants = kernel_constants(layer, query, key, value)
        shape = (constants["TILE"], layer.window)
        if shape not in self._visits:
            self._visits[shape] = self._plan_visits(*shape)
        layout = self._ends_on_device, self.positions, len(query), layer.scale
        return _Attend.apply(
            query, key, value, layer.sinks, self._visits[shape], layout, constants
        )[None]

    @cached_property
    def _ends_on_device(self) -> Tensor:
        return self._upload(self.batch.ends)

    def _plan_visits(self, tile: int, window: int | None) -> tuple[Visits, Visits]:
        """List the key tiles that each query tile sees, and the reverse."""
        ends = self.batch.ends
        firsts = np.arange(0, len(ends), tile)[:, None]
        meets = (firsts >= firsts.T) & (firsts < np.maximum.reduceat(ends, firsts[:, 0]))
        if window is not None:
            positions = np.array(self.batch.positions)
            lowest, highest = (
                x.reduceat(positions, firsts[:, 0]) for x in (np.minimum, np.maximum)
            )
            meets &= lowest[:, None] < highest + window
        return self._listed(meets), self._listed(meets.T)

    def _listed(self, meets: np.ndarray) -> Visits:
        starts = np.concatenate([[0], meets.sum(1).cumsum()])
        return Visits(self._upload(starts), self._upload(meets.nonzero()[1]))

    def _upload(self, numbers: np.ndarray) -> Tensor:
        return upload(numbers, self.positions.device, np.int32)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        visits: tuple[Visits, Visits],
        layout: tuple[Tensor, Tensor, int, float],
        constants: dict[str, Any],
    ) -> Tensor:
        (tokens, heads, _), (by_query, _) = query.shape, visits
        output = query.new_empty(tokens, heads, value.shape[-1])
        logsumexp = query.new_empty(heads, tokens, dtype=torch.float32)
        ctx.grid, ctx.plan = (len(by_query.starts) - 1, heads), (*visits, layout, constants)
        tensors = query, key, value, output, logsumexp
        pointer, more = sink_arguments(sinks, query)
        kernels.forward[ctx.grid](*tensors, pointer, *by_query, *layout, **constants, **more)
        ctx.save_for_backward(*tensors, sinks)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, logsumexp, sinks = ctx.saved_tensors
        (query, key, _), (by_query, by_key, layout, constants) = inputs, ctx.plan
        grad_query, deltas = torch.empty_like(query), torch.empty_like(logsumexp)
        shared = logsumexp, grad.contiguous(), deltas
        by_head = [torch.empty_like(x) for x in (query, output)]
        kernels.backward_queries[ctx.grid](
            *inputs, output, *shared, grad_query, *by_query, *layout, **constants
        )
        kernels.backward_keys[ctx.grid](*inputs, *shared, *by_head, *by_key, *layout, **constants)
        grad_key, grad_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in by_head)
        grad_sinks = None
        if ctx.needs_input_grad[3]:  # a sink is a key whose value is zero
            grad_sinks = -((sinks[:, None] - logsumexp).exp() * deltas).sum(1)
        return grad_query, grad_key, grad_value, grad_sinks, *[None] * 3
