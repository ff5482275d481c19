"""A paged KV cache, and a decoding step in fixed buffers that a CUDA graph can replay."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from afterword.model.attention import Attention, AttentionLayer
from afterword.model.backends.cuda import decode_kernels as kernels
from afterword.model.backends.cuda.attention import kernel_constants
from afterword.model.backends.cuda.graphs import Graphs
from afterword.model.backends.cuda.layers import by_token
from afterword.model.packing import PackedBatch

_PROGRAMS = 512  # about as many as a large GPU runs at once
_SMALLEST_BATCH = 64  # below this, a step's time is that of reading the weights


class PagedKVCache:
    """Each token has a slot: first the packed prompts', and then each sequence's own.

    Nothing moves when a sequence finishes. Its place in the batch stays, idle, until half are.
    """

    def __init__(
        self,
        prefill: Attention,
        prompts: PackedBatch,
        counts: Sequence[int],
        limit: int,
        device: torch.device,
        graphs: Graphs | None,
    ) -> None:
        self._prefill, self._graphs, self._limit = prefill, graphs, limit
        paths = [path for path, n in zip(prompts.paths, counts, strict=True) for _ in range(n)]
        self._lengths = np.array([len(path) for path in paths])
        table = np.zeros((len(paths), self._lengths.max() + limit), np.int32)
        self._slots = len(prompts.ids) + len(paths) * limit
        own = np.arange(len(prompts.ids), self._slots).reshape(len(paths), limit)
        for sequence, path in enumerate(paths):
            table[sequence, : len(path) + limit] = np.concatenate([path, own[sequence]])
        self._table = torch.from_numpy(table).to(device)
        self._layers: dict[nn.Module, list[Tensor]] = {}
        self._live, self._written = np.arange(len(paths)), -1
        self._inputs = self._table.new_empty(3, 0, dtype=torch.long)  # ids, positions, sequences
        self._replay: Callable[[], Tensor] | None = None

    def decode(
        self,
        forward: Callable[[Tensor, Tensor], Tensor],
        survivors: Sequence[int],
        tokens: Sequence[int],
    ) -> Tensor:
        self._written += 1
        assert self._written < self._limit
        self._live = live = self._live[list(survivors)]
        size = self._inputs.shape[1]
        shrinks = size > _SMALLEST_BATCH and 2 * len(live) <= size
        if not size or shrinks or (self._graphs is None and len(live) < size):
            self._inputs, self._replay = self._inputs.new_empty(3, len(live)), None
        inputs = np.zeros(self._inputs.shape, np.int64)
        inputs[:, : len(live)] = tokens, self._lengths[live] + self._written, live
        self._inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        if self._replay is not None:
            hidden = self._replay()
        else:
            step = partial(forward, self._inputs[0, :, None], self._inputs[1, :, None])
            steps_left = self._limit - self._written
            hidden, self._replay = (
                self._graphs.run(step, steps_left) if self._graphs else (step(), None)
            )
        return hidden[: len(live), 0].clone()  # the next replay overwrites it

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._written < 0:
            self._layers[layer.module] = [self._allocate(part[0]) for part in (key, value)]
            return self._prefill.attend(layer, query, key, value)
        query, key, value = (by_token(part[:, :, 0]) for part in (query, key, value))
        (size, heads, _), width = query.shape, value.shape[-1]
        splits = min(max(1, _PROGRAMS // (size * key.shape[1])), kernels.MOST_SPLITS.value)
        parts = query.new_empty(size, heads, splits, width, dtype=torch.float32)
        logsumexps = parts.new_empty(size, heads, splits)
        _, positions, sequences = self._inputs
        kernels.attend_split[size, key.shape[1], splits](
            *(query, key, value, *self._layers[layer.module], parts, logsumexps),
            *(self._table, sequences, positions),
            *(query.stride(0), key.stride(0), value.stride(0), self._table.shape[1], layer.scale),
            **kernel_constants(layer, query, key, value),
        )
        output = query.new_empty(size, 1, heads, width)
        kernels.merge_splits[(size * heads,)](parts, logsumexps, output, splits, WIDTH=width)
        return output

    def _allocate(self, prompts: Tensor) -> Tensor:
        """Make a layer's keys or values, and put the prompts' in the first slots."""
        heads, tokens, width = prompts.shape
        cache = prompts.new_empty(self._slots, heads, width)
        cache[:tokens] = prompts.transpose(0, 1)
        return cache
