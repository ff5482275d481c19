"""The paged KV cache read by the Triton kernels, with decoding steps replayed as CUDA graphs."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from afterword.model.backends.cuda import paged_kernels as kernels
from afterword.model.backends.cuda.attention import kernel_constants, sink_arguments
from afterword.model.backends.cuda.layers import by_token
from afterword.model.backends.cuda.replays import Replays
from afterword.model.backends.reference.kv_cache import Forward, KVCache, Prefill
from afterword.model.backends.transfers import upload
from afterword.model.layers.attention import Attention, AttentionLayer
from afterword.model.sequences import CachedSequence, Chunk

_PROGRAMS = 512  # about as many as a large GPU runs at once
_SMALLEST_BATCH = 16  # batch sizes double from here


class TritonKVCache(KVCache):
    """A decoding step reads only buffers that all of a model's caches share, as do its graphs."""

    def __init__(self, device: torch.device, max_sequences: int, replays: Replays) -> None:
        super().__init__(device, max_sequences)
        self._replays = replays
        self.inputs = replays.buffer("inputs", self.inputs.shape, device)
        self.ids, self.positions, self.rows, self.new_slots = self.inputs
        self._addresses: Tensor  # [1 + layers, 2]: the table's and its width, then each layer's

    def prefill(self, chunks: Sequence[Chunk]) -> Attention:
        return _Prefill(self, chunks)

    def decode(
        self, forward: Forward, sequences: Sequence[CachedSequence], is_static: bool
    ) -> Tensor:
        if not (is_static and self._replays.graphs.is_possible):
            return super().decode(forward, sequences, is_static)
        self._load(sequences)
        size = min(max(_SMALLEST_BATCH, 1 << (self.count - 1).bit_length()), len(self.ids))
        hidden = self._replays.run(size, partial(self._run, forward, size))
        return hidden[: self.count].clone()  # the next replay overwrites it

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (by_token(part[:, :, 0]) for part in (query, key, value))
        (size, heads, _), width = query.shape, value.shape[-1]
        splits = min(max(1, _PROGRAMS // (size * key.shape[1])), kernels.MOST_SPLITS.value)
        parts = query.new_empty(size, heads, splits, width, dtype=torch.float32)
        logsumexps = parts.new_empty(size, heads, splits)
        own = self._addresses[1 + list(self.layers).index(layer.module)]
        kernels.attend_split[size, key.shape[1], splits](
            *(query, key, value, own, parts, logsumexps),
            *(self._addresses[0], self.rows, self.positions),
            *(query.stride(0), key.stride(0), value.stride(0), layer.scale),
            **kernel_constants(layer, query, key, value),
        )
        output = query.new_empty(size, 1, heads, width)
        sinks, constants = sink_arguments(layer.sinks, parts)
        kernels.merge_splits[size, heads](
            parts, logsumexps, sinks, output, splits, WIDTH=width, **constants
        )
        return output

    def _load(self, sequences: Sequence[CachedSequence]) -> None:
        super()._load(sequences)
        layers = [(keys.data_ptr(), values.data_ptr()) for keys, values in self.layers.values()]
        addresses = torch.tensor([(self.table.data_ptr(), self.table.shape[1]), *layers])
        self._addresses = self._replays.buffer("addresses", addresses.shape, self.device)
        self._addresses.copy_(addresses, non_blocking=True)


class _Prefill(Prefill):
    def __init__(self, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        super().__init__(cache, chunks)
        slots = [slot for chunk in chunks for slot in chunk.sequence.slots[: chunk.stop]]
        self._slots = upload(slots, cache.device, np.int32)
        self._tiles: dict[int, Tensor] = {}  # by their size

    def _attend(self, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query = query[0].transpose(0, 1).contiguous()
        constants = kernel_constants(layer, query, keys, values)
        size = constants["TILE"]
        if size not in self._tiles:
            self._tiles[size] = upload(self._plan(size), query.device, np.int32)
        output = query.new_empty(1, *query.shape[:2], values.shape[-1])
        (sinks, more), tiles = sink_arguments(layer.sinks, query), self._tiles[size]
        kernels.prefill[len(tiles), query.shape[1]](
            query, keys, values, sinks, output, self._slots, tiles, layer.scale, **constants, **more
        )
        return output

    def _plan(self, size: int) -> list[tuple[int, ...]]:
        """List each tile's first query, its length, its first position, and its first slot."""
        queries = accumulate(self.lengths, initial=0)
        slots = accumulate((chunk.stop for chunk in self.chunks), initial=0)
        return [
            (query + position - chunk.start, min(size, chunk.stop - position), position, slot)
            for chunk, query, slot in zip(self.chunks, queries, slots, strict=False)
            for position in range(chunk.start, chunk.stop, size)
        ]
