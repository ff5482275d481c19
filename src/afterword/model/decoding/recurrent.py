"""Decode hybrid models, whose convolution, linear-attention or state-space layers keep a state.

Their attention layers use the paged KV cache. The states stay in transformers' own cache object,
which is put together again from its sequences' rows whenever the batch changes.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from torch import Tensor

from afterword.model.decoding.paged import PagedDecoder
from afterword.model.layers.attention import Unbatched
from afterword.model.paths import CACHE_NAMES, CacheBytes, LayerHook, Prediction, hooked
from afterword.model.sequences import CachedSequence, Chunk

if TYPE_CHECKING:
    from afterword.model.forward.fast import FastPath


class StateCache(transformers.DynamicCache):
    """The states of a batch, without its keys and values."""

    rows: int

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        return keys, values


class State(NamedTuple):
    """One sequence's row of a batch's states."""

    cache: StateCache
    row: int

    def copy(self) -> "State":
        """Copy it out, since its batch is changed in place and is much larger."""
        return State(_stacked([self]), 0)


class RecurrentDecoder(PagedDecoder):
    def __init__(self, path: "FastPath") -> None:
        super().__init__(path)
        arguments = inspect.signature(path.model.forward).parameters
        self._argument = next(name for name in CACHE_NAMES if name in arguments)
        self._state_bytes = 0

    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self.cache.token_bytes, self._state_bytes)

    def decode(self, sequences: Sequence[CachedSequence], hook: LayerHook | None) -> Prediction:
        forward = partial(self._forward, sequences, self.path.forward, self.cache)
        return self._decode(forward, sequences, hook, is_static=False)

    def _read(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Tensor:
        last: dict[CachedSequence, Tensor] = {}
        for pieces in _equal_pieces(chunks):
            sequences, length = [piece.sequence for piece in pieces], len(pieces[0].ids)
            arguments = Unbatched(self.cache.prefill(pieces)), pieces, len(pieces)
            with hooked(hook, [sequence.index for sequence in sequences], [length] * len(pieces)):
                hidden = self._forward(sequences, self._forward_chunks, *arguments)
            last |= zip(sequences, hidden[:, -1], strict=True)
        for chunk in chunks:
            for twin in chunk.twins:
                twin.state = chunk.sequence.state
        return torch.stack([last[chunk.sequence] for chunk in chunks])

    def _forward(
        self, sequences: Sequence[CachedSequence], forward: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        """Run the model from the sequences' states, and leave them their new ones."""
        states = [sequence.state for sequence in sequences]
        if states[0] is None:
            cache = StateCache(config=self.path.model.config)
            cache.rows = len(states)
        else:
            cache = states[0].cache
            if states != [State(cache, row) for row in range(cache.rows)]:
                cache = _stacked(states)
        hidden = forward(*arguments, **{self._argument: cache})
        for row, sequence in enumerate(sequences):
            sequence.state = State(cache, row)
        self._state_bytes = (
            self._state_bytes or _bytes([vars(x) for x in cache.layers]) // cache.rows
        )
        return hidden


def _equal_pieces(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """Cut chunks into batches of one length, since padding would enter a state.

    Each round at least halves the longest that is left, so there are few.
    """
    while chunks:
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        length = min(each for each in lengths if 2 * each > max(lengths))
        pieces = [x._replace(stop=x.start + length) for x in chunks if x.stop - x.start >= length]
        for is_new in (True, False):  # a new sequence has no state to be stacked
            if batch := [x for x in pieces if (x.start == 0) == is_new]:
                yield batch
        rests = (
            x._replace(start=x.start + length) if n >= length else x
            for x, n in zip(chunks, lengths, strict=True)
        )
        chunks = [chunk for chunk in rests if chunk.start < chunk.stop]


def _stacked(states: Sequence[State]) -> StateCache:
    """Copy the states into a new batch."""
    rows = [state.row for state in states]

    def joined(values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, dict):
            return {key: joined([value[key] for value in values]) for key in first}
        if isinstance(first, Tensor) and first.ndim > 1:
            return torch.stack([value[row] for value, row in zip(values, rows, strict=True)])
        return first.clone() if isinstance(first, Tensor) else first

    cache = copy.copy(states[0].cache)
    cache.layers, cache.rows = [copy.copy(layer) for layer in cache.layers], len(states)
    for index, layer in enumerate(cache.layers):
        vars(layer).update(joined([vars(state.cache.layers[index]) for state in states]))
    return cache


def _bytes(value: object) -> int:
    if isinstance(value, list | dict):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0
