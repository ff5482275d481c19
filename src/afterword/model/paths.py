"""What the fast path and the plain path both offer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from afterword.model.backends.reference.backend import Backend
from afterword.model.packing import Ids
from afterword.trajectory import Row, Trajectory, rows_of

# Entered around a forward pass, and told whose its tokens are: these rows', so many of each, in
# order. With a hook, rows share no tokens, as it may treat each row differently.
LayerHook = Callable[[Sequence[int], Sequence[int]], AbstractContextManager[None]]


class Scores(NamedTuple):
    """One entry per action, row after row."""

    logprobs: Tensor  # [N]
    entropies: Tensor  # [N]; zeros unless asked for
    hidden: Tensor | None  # [N, width]: the head's input, where the model has a head to watch


class Outputs(NamedTuple):
    """The model's output at each action, with the head still to be applied."""

    hidden: Tensor | None
    logits: Callable[[slice], Tensor]  # of some of the actions, with gradient
    score: Callable[[Tensor, float, bool], Scores]  # from ids, temperature and "with entropy"


class Prediction(NamedTuple):
    """The next token of each unfinished row."""

    logits: Tensor  # [rows, vocabulary]
    hidden: Tensor | None  # [rows, width]


class Decoder(Protocol):
    def start(self) -> Prediction: ...

    def advance(self, survivors: Sequence[int], tokens: Sequence[int]) -> Prediction:
        """Row `survivors[i]` becomes row i and takes `tokens[i]`; the other rows have finished."""


class ForwardPath(Protocol):
    shares_prompts: bool
    backend: Backend

    @property
    def device(self) -> torch.device: ...

    def fixed_weights(self, sampling: bool, keep: bool = True) -> AbstractContextManager[None]:
        """A stretch in which the weights do not change. The two methods below need one.

        `keep` allows working copies of the weights to be kept through it.
        """

    def outputs(self, rows: Sequence[Row], hook: LayerHook | None = None) -> Outputs: ...

    def decoder(
        self,
        prompts: Sequence[Ids],
        counts: Sequence[int],
        limit: int,
        hook: LayerHook | None = None,
    ) -> Decoder:
        """`counts[i]` rows for each prompt, of at most `limit` new tokens."""


def hooked(
    hook: LayerHook | None, rows: Sequence[int], lengths: Sequence[int]
) -> AbstractContextManager[None]:
    return hook(rows, lengths) if hook else nullcontext()


def score_actions(
    path: ForwardPath,
    rows: Sequence[Trajectory],
    entropy: bool = False,
    hook: LayerHook | None = None,
) -> Scores:
    """At the temperature that the rows were sampled at."""
    (temperature,) = {row.temperature for row in rows}
    ids = torch.tensor([token for row in rows for token in row.action_ids], device=path.device)
    return path.outputs(rows_of(rows), hook).score(ids, temperature, entropy)
