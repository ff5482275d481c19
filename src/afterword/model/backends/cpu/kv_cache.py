"""The paged KV cache on a CPU, read by the C++ kernels where they can."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afterword.model.backends.cpu.attention import fits_kernels, has_kernel, tiled
from afterword.model.backends.cpu.library import KernelCall, call
from afterword.model.backends.reference.kv_cache import Forward, KVCache, Prefill
from afterword.model.layers.attention import Attention, AttentionLayer
from afterword.model.packing import Span
from afterword.model.sequences import CachedSequence, Chunk

_SHARERS = 8  # sequences that read their common keys together; more would leave threads idle


class CpuKVCache(KVCache):
    def __init__(self, device: torch.device, max_sequences: int) -> None:
        super().__init__(device, max_sequences)
        self.plans: dict[tuple[Any, int | None], Any] = {}  # by fused block and batch size
        self._scratch: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._cosines: Tensor | None = None  # those that are in the scratch tensors
        self.is_static = False
        self._batch: list[CachedSequence] = []
        self._order = torch.zeros(max_sequences, dtype=torch.long)
        self._groups = torch.zeros(max_sequences, 3, dtype=torch.long)  # as in the C++
        self._group_count = torch.tensor(0)

    def forget_plans(self) -> None:
        self.plans.clear()

    def prefill(self, chunks: Sequence[Chunk]) -> Attention:
        return _Prefill(self, chunks)

    def decode(
        self, forward: Forward, sequences: Sequence[CachedSequence], is_static: bool
    ) -> Tensor:
        self.is_static = is_static
        return super().decode(forward, sequences, is_static)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self.has_kernel(layer):
            return super().attend(layer, query, key, value)
        query, key, value = (part[:, :, 0].contiguous() for part in (query, key, value))
        output = torch.empty_like(query)
        self.attention_call(layer, query, key, value, output)()
        return output[:, None]

    def has_kernel(self, layer: AttentionLayer) -> bool:
        return fits_kernels(layer, *self.layers[layer.module])

    def attention_call(
        self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, output: Tensor
    ) -> KernelCall:
        """Prepare attention over [sequences, heads, d], which also caches the key and the value.

        The call serves every decoding step, of any size, until the cache grows.
        """
        stored = (part.transpose(0, 1) for part in self.layers[layer.module])
        sinks = None if layer.sinks is None else layer.sinks.float()
        places = self.table, self.rows, self.positions, self._order, self._groups, self._group_count
        sizes = self.table.shape[1], self.slots, query.shape[1], *key.shape[1:], layer.window or 0
        tensors = query, key, value, output, *stored, sinks, *places
        return KernelCall("decode", *tensors, *sizes, layer.scale, float(layer.cap or 0))

    def scratch(self, name: str, *shape: int) -> Tensor:
        """Return [sequences, *shape]. All blocks share it, so it stays in the processor's cache."""
        if (name, shape) not in self._scratch:
            self._scratch[name, shape] = torch.empty(len(self.ids), *shape, dtype=torch.float32)
        return self._scratch[name, shape][: self.count]

    def load_angles(self, cos: Tensor, sin: Tensor) -> None:
        """Copy a step's rotary angles to the scratch tensors, once for all blocks."""
        if self._cosines is not cos:
            self._cosines = cos
            self.scratch("cos", *cos.shape[1:]).copy_(cos)
            self.scratch("sin", *sin.shape[1:]).copy_(sin)

    def _allocate(self, like: Tensor) -> Tensor:
        """Lay each head's slots out together, as one thread reads them."""
        return like.new_empty(like.shape[1], self.slots, like.shape[2]).transpose(0, 1)

    def _load(self, sequences: Sequence[CachedSequence]) -> None:
        super()._load(sequences)
        if list(sequences) != self._batch:
            self._batch = list(sequences)
            self._group()

    def _group(self) -> None:
        """Find the sequences that begin with the same slots."""
        batch, table, rows = self._batch, self.table.numpy(), self.rows.tolist()
        order = sorted(range(len(batch)), key=lambda place: batch[place].slots)
        groups = [[0, 1, 0]]
        for index, (previous, place) in enumerate(pairwise(order), 1):
            # Two sequences' last slots always differ.
            common = int((table[rows[previous]] != table[rows[place]]).argmax())
            first, count, shared = groups[-1]
            common = min(common, shared) if count > 1 else common
            if count < _SHARERS and count * common > (count - 1) * shared:  # it saves more reads
                groups[-1] = [first, count + 1, common]
            else:
                groups.append([index, 1, 0])
        self._order[: len(order)] = torch.tensor(order)
        self._groups[: len(groups)] = torch.tensor(groups)
        self._group_count.fill_(len(groups))


class _Prefill(Prefill):
    def _attend(self, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not has_kernel(layer, keys, values, max(chunk.stop for chunk in self.chunks)):
            return super()._attend(layer, query, keys, values)
        query, (slots, key_heads, width) = query.transpose(1, 2).contiguous(), keys.shape
        output = torch.empty_like(query)
        tensors = query, keys.transpose(0, 1), values.transpose(0, 1), output
        sizes = query.shape[2], key_heads, width
        call("attend", *tensors, slots * width, width, *self._tiles, *sizes, layer.scale)
        return output

    @cached_property
    def _tiles(self) -> tuple[Tensor, Tensor, int]:
        queries = zip(accumulate(self.lengths, initial=0), self.lengths, strict=False)
        keys = (_runs(chunk.sequence.slots[: chunk.stop]) for chunk in self.chunks)
        return tiled(zip(queries, keys, strict=True))


def _runs(slots: list[int]) -> list[Span]:
    """Join neighbouring slots."""
    edges = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist(), len(slots)]
    return [(slots[start], stop - start) for start, stop in pairwise(edges)]
