"""LongRoPE, as in Phi-3: a sequence that passes a limit is read anew, with slower rotations.

transformers chooses the rotations once for a pass, by its longest row, which would move the other
rows' log-probs. Here a token is predicted as the model would predict it from its context alone.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from afterword.model.backends.transfers import upload
from afterword.model.border import Layer
from afterword.model.patches.scope import Patch, applied
from afterword.model.paths import CacheBytes, Decoder, LayerHook, Prediction
from afterword.model.sequences import CachedSequence, Chunk
from afterword.trajectory import Row


class SplitRows(NamedTuple):
    """Rows that each lie on one side of the limit. Their actions are in the original order."""

    rows: Sequence[Row]
    owners: Sequence[int]  # the row that each came from
    is_long: Sequence[bool]


class LongRope:
    """Keeps a model's short and long sequences apart. Without LongRoPE, it changes nothing."""

    def __init__(self, model: nn.Module) -> None:
        found: Any = (x for x in model.modules() if getattr(x, "rope_type", None) == "longrope")
        self.rotary: Layer = next(found, None)
        self.limit = 0  # the most tokens that are read with the short rotations
        if self.rotary is not None:
            self.limit = self.rotary.config.rope_parameters["original_max_position_embeddings"]

    def split(self, rows: Sequence[Row]) -> SplitRows:
        """Cut each row whose actions lie on both sides of the limit into a short and a long one."""
        parts: list[tuple[Row, int, bool]] = []
        for owner, row in enumerate(rows):
            cut = max(0, self.limit + 1 - len(row.prompt_ids))  # the response's short tokens
            if not self.limit or len(row.response_ids) <= cut:
                parts.append((row, owner, False))
                continue
            is_action = row.is_action or (True,) * len(row.response_ids)
            if any(is_action[:cut]):
                short = Row(row.prompt_ids, row.response_ids[:cut], is_action[:cut])
                parts.append((short, owner, False))
            parts.append((row._replace(is_action=(False,) * cut + is_action[cut:]), owner, True))
        return SplitRows(*zip(*parts, strict=True))

    def rotating(self, is_long: np.ndarray) -> AbstractContextManager[None]:
        """Give the long rotations to the tokens that `is_long`, of [B, T] or [B, 1], marks."""
        if not is_long.any():
            return nullcontext()
        angles = partial(self._angles, self.rotary.forward, is_long)
        return applied([Patch(self.rotary, "forward", angles)])

    def decoder(self, new: Callable[[], Decoder]) -> Decoder:
        return LongRopeDecoder(new(), new(), self.limit) if self.limit else new()

    def _angles(
        self,
        forward: Callable[..., tuple[Tensor, ...]],
        is_long: np.ndarray,
        hidden: Tensor,
        position_ids: Tensor,
    ) -> tuple[Tensor, ...]:
        short = forward(hidden, position_ids.clamp(max=self.limit - 1))
        long = forward(hidden, nn.functional.pad(position_ids, (0, 1), value=self.limit))
        marks = upload(is_long[..., None], hidden.device, np.bool_)
        return tuple(torch.where(marks, x[:, :-1], y) for x, y in zip(long, short, strict=True))


class LongRopeDecoder:
    """A `Decoder` made of two, with the same slots: one for each side of the limit.

    No pass mixes the sides, so the model's own choice of rotations is right.
    """

    def __init__(self, short: Decoder, long: Decoder, limit: int) -> None:
        self.short, self.long, self.limit = short, long, limit

    def reserve(self, slots: int) -> None:
        self.short.reserve(slots)
        self.long.reserve(slots)  # which allocates nothing until it is used

    def skip_step(self) -> None:
        self.short.skip_step()
        self.long.skip_step()

    def forget_weights(self) -> None:
        self.short.forget_weights()
        self.long.forget_weights()

    def cache_bytes(self) -> CacheBytes:
        per_token, per_sequence = self.short.cache_bytes()
        return CacheBytes(2 * per_token, per_sequence)

    def prefill(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Prediction | None:
        # A long sequence's start is read short too, since a short one may reuse those slots.
        starts = [x._replace(stop=min(x.stop, self.limit)) for x in chunks if x.start < self.limit]
        parts = []
        prediction = self.short.prefill(starts, hook) if starts else None
        if prediction:
            parts.append(([x for chunk in starts for x in chunk.ready], prediction))
        parts += [self._read_long(x, hook) for x in chunks if x.ready and x.stop > self.limit]
        return _in_order([x for chunk in chunks for x in chunk.ready], parts) if parts else None

    def decode(self, sequences: Sequence[CachedSequence], hook: LayerHook | None) -> Prediction:
        short = [x for x in sequences if len(x.ids) <= self.limit]
        crossing = [x for x in sequences if len(x.ids) == self.limit + 1]
        long = [x for x in sequences if len(x.ids) > self.limit + 1]
        parts = []
        for own, decoder in ((short, self.short), (long, self.long)):
            if own:
                parts.append((own, decoder.decode(own, hook)))
            else:
                decoder.skip_step()
        parts += [self._read_long(Chunk(x, 0, len(x.ids), []), hook) for x in crossing]
        return _in_order(sequences, parts)

    def _read_long(
        self, chunk: Chunk, hook: LayerHook | None
    ) -> tuple[list[CachedSequence], Prediction]:
        """Read a sequence from its start in one pass, which its length makes a long one."""
        chunk.sequence.state = None
        prediction = self.long.prefill([chunk._replace(start=0)], hook)
        assert prediction is not None
        return chunk.ready, prediction


def _in_order(
    sequences: Sequence[CachedSequence], parts: list[tuple[list[CachedSequence], Prediction]]
) -> Prediction:
    if len(parts) == 1 and parts[0][0] == list(sequences):
        return parts[0][1]
    places = {x: place for place, x in enumerate(x for own, _ in parts for x in own)}
    logits, hidden = zip(*(prediction for _, prediction in parts), strict=True)
    joined = Prediction(torch.cat(logits), None if hidden[0] is None else torch.cat(hidden))
    return joined.take([places[sequence] for sequence in sequences])
