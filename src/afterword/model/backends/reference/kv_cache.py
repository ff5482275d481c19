"""The paged KV cache: each token's key and value lie in the slot that the scheduler gave it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from afterword.model.backends.reference.attention import (
    causal_mask,
    eager_attention,
    masked_attention,
)
from afterword.model.backends.transfers import may_queue, upload
from afterword.model.layers.attention import Attention, AttentionLayer, NoFastPath
from afterword.model.sequences import CachedSequence, Chunk

Forward = Callable[[Tensor, Tensor], Tensor]  # runs the model on ids and positions of [B, 1]


class KVCache:
    """The cache's tensors, and the `Attention` of a decoding step, which reads fixed buffers.

    `table[row, position]` is a token's slot. A sequence keeps its row for as long as it runs, so
    nothing moves when another ends. A place in the batch that is not used has row and position 0.
    """

    def __init__(self, device: torch.device, max_sequences: int) -> None:
        self.device, self.slots = device, 0
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values: [slots, key heads, d]
        self.inputs = torch.zeros(4, max_sequences, dtype=torch.long, device=device)
        self.ids, self.positions, self.rows, self.new_slots = self.inputs
        self.table = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self.count = self.longest = 0  # of this step's sequences
        self._rows: dict[CachedSequence, int] = {}
        self._free_rows = list(range(max_sequences, 0, -1))

    @property
    def token_bytes(self) -> int:
        return sum(part[0].nbytes for parts in self.layers.values() for part in parts)

    def reserve(self, slots: int) -> None:
        """Grow to so many slots, one tensor at a time."""
        self.slots = slots
        self.forget_plans()
        for parts in self.layers.values():
            for index, old in enumerate(parts):
                parts[index] = self._allocate(old)
                parts[index][: len(old)] = old

    def forget_plans(self) -> None:
        """Drop whatever holds the address of a weight or of a tensor here."""

    def prefill(self, chunks: Sequence[Chunk]) -> Attention:
        """Return the attention of one pass over the chunks, laid end to end."""
        return Prefill(self, chunks)

    def decode(
        self, forward: Forward, sequences: Sequence[CachedSequence], is_static: bool
    ) -> Tensor:
        """Read each sequence's last token, and return the head's input: [sequences, width].

        `is_static` promises that no Python has to run in `forward`, so it may be replayed.
        """
        self._load(sequences)
        return self._run(forward, self.count)

    def skip_step(self) -> None:
        """Note a decoding step without sequences, so that any that comes back is read anew."""
        self._load([])

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        count = self.count
        stored = self.write(layer, self.new_slots[:count], key[:, :, 0], value[:, :, 0])
        now, positions = self.positions[:count], torch.arange(self.longest, device=self.device)
        # Past its end a row repeats its last slot, as one that was never written may hold NaN.
        slots = self.table[self.rows[:count, None], positions.minimum(now[:, None])]
        mask = causal_mask(now, positions, layer.window, query.dtype)[:, None, None]
        key, value = (part[slots].transpose(1, 2) for part in stored)
        return eager_attention(layer, query, key, value, mask).transpose(1, 2)

    def write(self, layer: AttentionLayer, slots: Tensor, *new: Tensor) -> list[Tensor]:
        """Store keys and values of [tokens, key heads, d], and return all that the layer has."""
        if any(len(part) != len(slots) for part in new):
            raise NoFastPath("its attention does not have one key for each token")
        if layer.module not in self.layers:
            self.layers[layer.module] = [self._allocate(part) for part in new]
        for stored, part in zip(self.layers[layer.module], new, strict=True):
            stored[slots] = part
        return self.layers[layer.module]

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(self.slots, *like.shape[1:])

    def _run(self, forward: Forward, size: int) -> Tensor:
        return forward(self.ids[:size, None], self.positions[:size, None])[:, 0]

    def _load(self, sequences: Sequence[CachedSequence]) -> None:
        """Put a step's tokens into the buffers, with one upload unless a sequence has joined."""
        for gone in self._rows.keys() - set(sequences):
            self._free_rows.append(self._rows.pop(gone))
        if not sequences:
            return
        self.count, self.longest = len(sequences), max(len(x.slots) for x in sequences)
        self._free_rows.sort(reverse=True)
        joined = [sequence for sequence in sequences if sequence not in self._rows]
        self._rows |= {sequence: self._free_rows.pop() for sequence in joined}
        self._grow_table(max(self._rows.values()) + 1, self.longest)
        if joined:
            slots = np.zeros((len(joined), self.longest), np.int32)
            for row, sequence in zip(slots, joined, strict=True):
                row[: len(sequence.slots)] = sequence.slots
            rows = upload([self._rows[sequence] for sequence in joined], self.device)
            self.table[rows, : self.longest] = upload(slots, self.device, np.int32)
        inputs = np.zeros(self.inputs.shape, np.int64)
        inputs.T[: self.count] = [
            (x.ids[-1], len(x.slots) - 1, self._rows[x], x.slots[-1]) for x in sequences
        ]
        self.inputs.copy_(torch.from_numpy(inputs), non_blocking=may_queue(self.device))
        _, positions, rows, new_slots = self.inputs[:, : self.count]
        self.table[rows, positions] = new_slots.int()

    def _grow_table(self, rows: int, length: int) -> None:
        old = self.table
        if rows > len(old) or length > old.shape[1]:
            sizes = max(rows, len(old), 64), max(length, old.shape[1], 1024)
            self.table = old.new_zeros([1 << (size - 1).bit_length() for size in sizes])
            self.table[: len(old), : old.shape[1]] = old
            self.forget_plans()


class Prefill:
    """An `Attention` that caches all the chunks' keys first, as one may be another's prefix."""

    def __init__(self, cache: KVCache, chunks: Sequence[Chunk]) -> None:
        self.cache, self.chunks = cache, chunks
        self.lengths = [chunk.stop - chunk.start for chunk in chunks]
        slots = [slot for x in chunks for slot in x.sequence.slots[x.start : x.stop]]
        self._new_slots = upload(slots, cache.device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        new = (part[0].transpose(0, 1) for part in (key, value))
        return self._attend(layer, query, *self.cache.write(layer, self._new_slots, *new))

    def _attend(self, layer: AttentionLayer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for slots, own in zip(self._seen_slots, query.split(self.lengths, dim=2), strict=True):
            key, value = (part[slots].transpose(0, 1)[None] for part in (keys, values))
            positions = torch.arange(len(slots), device=slots.device)
            mask_of = partial(_chunk_mask, positions, own.shape[2], layer.window, own.dtype)
            outputs.append(masked_attention(layer, own, key, value, mask_of).transpose(1, 2))
        return torch.cat(outputs, dim=1)

    @cached_property
    def _seen_slots(self) -> list[Tensor]:
        return [upload(x.sequence.slots[: x.stop], self.cache.device) for x in self.chunks]


def _chunk_mask(
    positions: Tensor, length: int, window: int | None, dtype: torch.dtype, start: int, stop: int
) -> Tensor:
    """Mask the queries start:stop of a chunk, which is the last `length` of the positions."""
    keys = positions[: len(positions) - length + stop]
    return causal_mask(keys[start - stop :], keys, window, dtype)
