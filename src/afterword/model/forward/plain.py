"""The plain path: the model's own forward. It is the fallback, and the oracle for the fast path.

Without `own_cache` it needs nothing but `model(input_ids=..., use_cache=False).logits`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from afterword.chat.pictures.picture import has_pictures
from afterword.model.backends.choose import backend_for
from afterword.model.blocks import head_of
from afterword.model.border import Network
from afterword.model.forward.long_rope import LongRope
from afterword.model.patches.config import soft_cap_patches
from afterword.model.patches.scope import applied
from afterword.model.paths import (
    CACHE_NAMES,
    CacheBytes,
    Decoder,
    LayerHook,
    Outputs,
    Prediction,
    Scores,
    hooked,
)
from afterword.model.sequences import CachedSequence, Chunk
from afterword.model.vision.showing import Placed, showing
from afterword.model.vision.tower import Tower
from afterword.trajectory import Row


class PlainPath:
    """A `ForwardPath` that runs the model's own code."""

    shares_prompts = False
    tokens_computed = 0
    tower: Tower | None = None  # once pictures are allowed

    def __init__(
        self, model: Network, vocabulary: int, dtype: torch.dtype, own_cache: bool
    ) -> None:
        self.model, self.vocabulary, self.dtype = model, vocabulary, dtype
        self.own_cache = own_cache
        self.backend = backend_for(self.device)  # only for its sizes
        self.long_rope = LongRope(model)
        config = getattr(model, "config", None)
        sizes = [getattr(config, name, 1) for name in ("num_hidden_layers", "hidden_size")]
        self.cache_bytes = CacheBytes(2 * sizes[0] * sizes[1] * dtype.itemsize, 0)  # at most

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def working_weights(self, sampling: bool, keep: bool = True) -> AbstractContextManager[None]:
        return nullcontext()

    def patches_applied(self) -> AbstractContextManager[None]:
        return applied(soft_cap_patches(self.model))

    def outputs(self, rows: Sequence[Row], hook: LayerHook | None = None) -> Outputs:
        rows, owners, is_long = self.long_rope.split(rows)
        sequences = [row.prompt_ids + row.response_ids[:-1] for row in rows]
        longest = max(map(len, sequences))
        rotating = self.long_rope.rotating(np.array(is_long)[:, None])
        with hooked(hook, owners, [longest] * len(rows)), rotating:
            output, hidden, _ = self.read(sequences, use_cache=False)
        self.tokens_computed += longest * len(rows) if torch.is_grad_enabled() else 0
        places = (
            [index for index, row in enumerate(rows) for _ in row.action_offsets],
            [len(row.prompt_ids) - 1 + offset for row in rows for offset in row.action_offsets],
        )
        logits = self.restricted(output.logits[places])
        hidden = None if hidden is None else hidden[places]

        def score(ids: Tensor, temperature: float, entropy: bool) -> Scores:
            logprobs = (logits / temperature).log_softmax(-1)
            picked = logprobs.gather(1, ids if ids.ndim == 2 else ids[:, None]).view(ids.shape)
            entropies = picked.new_zeros(len(ids))
            if entropy:
                entropies = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
            return Scores(picked, entropies, hidden)

        return Outputs(hidden, lambda actions: logits[actions], score, np.arange(len(logits)))

    def decoder(self) -> Decoder:
        return self.long_rope.decoder(lambda: _Decoder(self))

    def read(
        self, sequences: Sequence[Sequence[int]], use_cache: bool
    ) -> tuple[Any, Tensor | None, int | None]:
        """Run `forward` on whole sequences, with any pictures.

        Where those have a grid, also return the position that follows the first sequence.
        """
        # A causal model cannot see padding on the right, so it needs no mask.
        if not (self.tower and any(map(has_pictures, sequences))):
            ids = pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
            return *self.forward(ids, use_cache=use_cache), None
        size = max(map(len, sequences))
        placed = [Placed(x, 0, range(n * size, n * size + len(x))) for n, x in enumerate(sequences)]
        with showing(self.tower, placed, (len(sequences), size)) as shown:
            arguments, following = shown.arguments | shown.token_types, None
            if shown.positions.ndim == 3:
                arguments["position_ids"] = shown.positions
                following = len(sequences[0]) + shown.shifts[0]
            return *self.forward(shown.ids, use_cache=use_cache, **arguments), following

    def forward(self, ids: Tensor, **arguments: Any) -> tuple[Any, Tensor | None]:
        """Return the model's output, and its head's input if it has a head that we can find."""
        captured: list[Tensor] = []
        head = head_of(self.model)
        with self.patches_applied(), ExitStack() as stack:
            if head is not None:
                stack.enter_context(head.register_forward_pre_hook(lambda _, x: captured.extend(x)))
            if self.dtype == torch.bfloat16:
                # Inside another autocast, its cache of cast weights would outlive an update.
                casting = torch.autocast(self.device.type, self.dtype, cache_enabled=False)
                stack.enter_context(casting)
            output = self.model(input_ids=ids.to(self.device), **arguments)
        return output, captured[0] if captured else None

    def restricted(self, logits: Tensor) -> Tensor:
        """Keep the logits of real tokens, in float32 or wider."""
        return logits[:, : self.vocabulary].to(torch.promote_types(self.dtype, torch.float32))


class _Cohort:
    """Sequences that began together from one prompt. They are equally long, so need no padding.

    Those that have left are fed zeros and ignored: caches differ too much in how they drop a row.
    """

    def __init__(self, path: PlainPath, members: list[CachedSequence]) -> None:
        self.path, self.members = path, members
        self.ids = [list(member.ids) for member in members]
        self.position: int | None = None  # of the next token, where pictures have a grid
        self.cache: dict[str, Any] = {}
        for member in members:
            member.state = self

    def predict(self, hook: LayerHook | None) -> dict[CachedSequence, Prediction]:
        lengths = [1 if self.cache else len(ids) for ids in self.ids]
        with hooked(hook, [member.index for member in self.members], lengths):
            if self.cache:
                output, hidden = self._read_last_tokens()
            else:
                output, hidden, self.position = self.path.read(self.ids, self.path.own_cache)
        if self.path.own_cache:
            name = next(name for name in CACHE_NAMES if name in output)
            self.cache = {name: output[name]}
        logits = self.path.restricted(output.logits[:, -1]).clone()  # lets the rest be freed
        return {
            member: Prediction(logits[row], None if hidden is None else hidden[row, -1].clone())
            for row, member in enumerate(self.members)
            if member.state is self
        }

    def advance(self) -> None:
        for member, ids in zip(self.members, self.ids, strict=True):
            ids.append(member.ids[-1] if member.state is self else 0)

    def _read_last_tokens(self) -> tuple[Any, Tensor | None]:
        ids, arguments = torch.tensor([x[-1:] for x in self.ids]), dict(self.cache)
        if self.position is not None:
            shape = 3, len(ids), 1
            arguments["position_ids"] = torch.full(shape, self.position, device=self.path.device)
            self.position += 1
        return self.path.forward(ids, use_cache=True, **arguments)


class _Decoder:
    """A `Decoder` that runs one cohort at a time, and reads a prompt whole at its last chunk."""

    def __init__(self, path: PlainPath) -> None:
        self.path = path

    def reserve(self, slots: int) -> None:
        pass

    def skip_step(self) -> None:
        pass

    def forget_weights(self) -> None:
        pass

    def cache_bytes(self) -> CacheBytes:
        return self.path.cache_bytes

    def prefill(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Prediction | None:
        cohorts = [_Cohort(self.path, chunk.ready) for chunk in chunks if chunk.ready]
        sequences = [sequence for cohort in cohorts for sequence in cohort.members]
        return _predict(cohorts, sequences, hook) if cohorts else None

    def decode(self, sequences: Sequence[CachedSequence], hook: LayerHook | None) -> Prediction:
        cohorts = list(dict.fromkeys(sequence.state for sequence in sequences))
        for cohort in cohorts:
            cohort.advance()
        return _predict(cohorts, sequences, hook)


def _predict(
    cohorts: list[_Cohort], sequences: Sequence[CachedSequence], hook: LayerHook | None
) -> Prediction:
    found = {member: x for cohort in cohorts for member, x in cohort.predict(hook).items()}
    logits, hidden = zip(*(found[sequence] for sequence in sequences), strict=True)
    return Prediction(torch.stack(logits), None if hidden[0] is None else torch.stack(hidden))
