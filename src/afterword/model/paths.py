"""What the fast path and the plain path both offer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from afterword.model.backends.reference.backend import Backend
from afterword.model.backends.transfers import upload
from afterword.model.sequences import CachedSequence, Chunk
from afterword.model.vision.tower import Tower
from afterword.trajectory import Row, Trajectory, rows_of

# Entered around a forward pass, and told whose its tokens are: these sequences', so many of each,
# in order. With a hook, sequences share no tokens, as it may treat each one differently.
LayerHook = Callable[[Sequence[int], Sequence[int]], AbstractContextManager[None]]


CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

Actions = slice | np.ndarray  # some of a pass's actions, by their indices


class Scores(NamedTuple):
    """What the policy makes of each action, row after row."""

    logprobs: Tensor  # [N], or [N, k] if k ids were asked for at each action
    entropies: Tensor  # [N]; zeros unless asked for
    hidden: Tensor | None  # [N, width]: the head's input, where the model has a head to watch


class Outputs(NamedTuple):
    """The model's output at each action, with the head still to be applied."""

    hidden: Tensor | None
    logits: Callable[[Actions], Tensor]  # with gradient
    score: Callable[[Tensor, float, bool], Scores]  # from ids, temperature and "with entropy"
    nodes: np.ndarray  # [N]: the same number for actions that are predicted by the same token


class Prediction(NamedTuple):
    """The logits of some sequences' next tokens, and the head's input there."""

    logits: Tensor  # [sequences, vocabulary]
    hidden: Tensor | None  # [sequences, width]

    def take(self, places: Sequence[int]) -> "Prediction":
        index = upload(places, self.logits.device)
        return Prediction(self.logits[index], None if self.hidden is None else self.hidden[index])


class CacheBytes(NamedTuple):
    """The memory that sampling keeps."""

    per_token: int  # keys and values
    per_sequence: int  # recurrent states


class Decoder(Protocol):
    """Runs the model for the sampler, and holds its cache."""

    def reserve(self, slots: int) -> None:
        """Grow the KV cache to so many slots."""

    def prefill(self, chunks: Sequence[Chunk], hook: LayerHook | None) -> Prediction | None:
        """Read the chunks, and predict for each sequence that is then ready, if any is."""

    def decode(self, sequences: Sequence[CachedSequence], hook: LayerHook | None) -> Prediction:
        """Read the last token of each. Those that are left out are forgotten until they return."""

    def skip_step(self) -> None:
        """Note a decoding step in which no sequence is running."""

    def forget_weights(self) -> None:
        """Drop whatever was prepared for the present working weights."""

    def cache_bytes(self) -> CacheBytes:
        """Measure what the cache holds, once some sequences have been decoded."""


class ForwardPath(Protocol):
    """A way to run a model, for training and for sampling."""

    shares_prompts: bool
    backend: Backend
    cache_bytes: CacheBytes
    tower: Tower | None
    tokens_computed: int  # that `outputs` has put through the model with autograd on, so far

    @property
    def device(self) -> torch.device: ...

    def working_weights(self, sampling: bool, keep: bool = True) -> AbstractContextManager[None]:
        """Open a stretch in which the weights do not change. `keep` allows copies of them."""

    def patches_applied(self) -> AbstractContextManager[None]:
        """Within such a stretch, alter the model. `outputs` and a decoder's steps need both."""

    def outputs(self, rows: Sequence[Row], hook: LayerHook | None = None) -> Outputs:
        """Run the model on some rows, up to its head."""

    def decoder(self) -> Decoder: ...


def hooked(
    hook: LayerHook | None, sequences: Sequence[int], lengths: Sequence[int]
) -> AbstractContextManager[None]:
    """Enter the hook, if there is one."""
    return hook(sequences, lengths) if hook else nullcontext()


def score_actions(
    path: ForwardPath,
    trajectories: Sequence[Trajectory],
    entropy: bool = False,
    hook: LayerHook | None = None,
) -> Scores:
    """Compute each action's log-prob, at the temperature that it was sampled at, or 1 if greedy."""
    (temperature,) = {trajectory.temperature for trajectory in trajectories}
    ids = upload([token for x in trajectories for token in x.action_ids], path.device)
    return path.outputs(rows_of(trajectories), hook).score(ids, temperature or 1.0, entropy)
