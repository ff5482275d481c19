"""The fast path's decoder: packed prefill and batched decoding, over a paged KV cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from afterword.chat.pictures.picture import has_pictures
from afterword.model.backends.transfers import upload
from afterword.model.layers.attention import Attention
from afterword.model.patches.scope import has_hooks
from afterword.model.paths import CacheBytes, LayerHook, Prediction, hooked
from afterword.model.sequences import CachedSequence, Chunk
from afterword.model.vision.showing import Placed, showing

if TYPE_CHECKING:
    from afterword.model.forward.fast import FastPath


class PagedDecoder:
    """A `Decoder` for models in which only attention looks at earlier tokens."""

    def __init__(self, path: "FastPath") -> None:
        self.path, self.cache = path, path.backend.kv_cache()
        self._has_hooks = any(map(has_hooks, path.model.modules()))

    def reserve(self, slots: int) -> None:
        self.cache.reserve(slots)

    def skip_step(self) -> None:
        self.cache.skip_step()

    def forget_weights(self) -> None:
        self.cache.forget_plans()

    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self.cache.token_bytes, 0)

    def prefill(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Prediction | None:
        last = self._read(chunks, hook)
        places = [place for place, chunk in enumerate(chunks) for _ in chunk.ready]
        return self._predict(last).take(places) if places else None

    def decode(self, sequences: Sequence[CachedSequence], hook: LayerHook | None) -> Prediction:
        forward = partial(self.path.forward, self.cache)
        # A recording would hold on to the memory of copies that are made within the step.
        is_static = self.path.keeps_weights and not (hook or self._has_hooks)
        return self._decode(forward, sequences, hook, is_static)

    def _decode(
        self,
        forward: Callable[[Tensor, Tensor], Tensor],
        sequences: Sequence[CachedSequence],
        hook: LayerHook | None,
        is_static: bool,
    ) -> Prediction:
        if any(sequence.shift for sequence in sequences):
            shifts = upload([[sequence.shift] for sequence in sequences], self.path.device)
            forward, is_static = partial(_shifted, forward, shifts), False
        with hooked(hook, [sequence.index for sequence in sequences], [1] * len(sequences)):
            return self._predict(self.cache.decode(forward, sequences, is_static))

    def _read(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Tensor:
        """Run the model on the chunks, and return the head's input at the end of each."""
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        with hooked(hook, [chunk.sequence.index for chunk in chunks], lengths):
            hidden = self._forward_chunks(self.cache.prefill(chunks), chunks, 1)
        return hidden[0, upload([end - 1 for end in accumulate(lengths)], hidden.device)]

    def _forward_chunks(
        self, attention: Attention, chunks: Sequence[Chunk], rows: int, **cache: object
    ) -> Tensor:
        """Run the model on the chunks, laid end to end in so many rows."""
        path = self.path
        if not (path.tower and any(has_pictures(chunk.sequence.ids) for chunk in chunks)):
            ids = [token for chunk in chunks for token in chunk.ids]
            positions = [x for chunk in chunks for x in range(chunk.start, chunk.stop)]
            inputs = upload([ids, positions], path.device).view(2, rows, -1)
            return path.forward(attention, inputs[0], inputs[1], None, **cache)
        edges = list(accumulate((chunk.stop - chunk.start for chunk in chunks), initial=0))
        spans = zip(chunks, pairwise(edges), strict=True)
        placed = [Placed(chunk.sequence.ids, chunk.start, range(*span)) for chunk, span in spans]
        with showing(path.tower, placed, (rows, edges[-1] // rows)) as shown:
            for chunk, shift in zip(chunks, shown.shifts, strict=True):
                for sequence in (chunk.sequence, *chunk.twins):
                    sequence.shift = shift
            return path.forward(attention, shown.ids, shown.positions, shown.arguments, **cache)

    def _predict(self, hidden: Tensor) -> Prediction:
        return Prediction(self.path.head.logits(hidden), hidden)


def _shifted(
    forward: Callable[[Tensor, Tensor], Tensor], shifts: Tensor, ids: Tensor, positions: Tensor
) -> Tensor:
    return forward(ids, positions + shifts)
