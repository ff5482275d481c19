"""The fast path's decoder: packed prefill and batched decoding, over a paged KV cache."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from torch import Tensor

from afterword.model.backends.transfers import upload
from afterword.model.patches.scope import has_hooks
from afterword.model.paths import CacheBytes, LayerHook, Prediction, hooked
from afterword.model.sequences import CachedSequence, Chunk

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
        with hooked(hook, [sequence.index for sequence in sequences], [1] * len(sequences)):
            hidden = self.cache.decode(forward, sequences, is_static)
        return self._predict(hidden)

    def _read(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Tensor:
        """Run the model on the chunks, and return the head's input at the end of each."""
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        with hooked(hook, [chunk.sequence.index for chunk in chunks], lengths):
            hidden = self.path.forward(self.cache.prefill(chunks), *self._inputs(chunks)[:, None])
        return hidden[0, upload([end - 1 for end in accumulate(lengths)], hidden.device)]

    def _inputs(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return [2, tokens]: the chunks' ids and their positions."""
        ids = [token for chunk in chunks for token in chunk.ids]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.stop)]
        return upload([ids, positions], self.path.device)

    def _predict(self, hidden: Tensor) -> Prediction:
        return Prediction(self.path.head.logits(hidden), hidden)
