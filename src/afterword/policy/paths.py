"""What the fast path and the plain path both offer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from afterword.policy.stream import Ids
from afterword.trajectory import Trajectory


class Scores(NamedTuple):
    """One entry per action, row after row."""

    logprobs: Tensor  # [N]
    entropies: Tensor  # [N]; zeros unless asked for
    hidden: Tensor | None  # [N, width]: the head's input, where the model has a head to watch


class Prediction(NamedTuple):
    """The next token of each unfinished row."""

    logits: Tensor  # [rows, vocabulary]
    hidden: Tensor | None  # [rows, width]


class Decoder(Protocol):
    def start(self) -> Prediction: ...

    def advance(self, survivors: Sequence[int], tokens: Sequence[int]) -> Prediction:
        """Row `survivors[i]` becomes row i and takes `tokens[i]`; the other rows have finished."""


class Path(Protocol):
    shares_prompts: bool

    def fixed_weights(self, sampling: bool) -> AbstractContextManager[None]:
        """A stretch in which the weights do not change. The two methods below need one."""

    def score(self, rows: Sequence[Trajectory], temperature: float, entropy: bool) -> Scores: ...

    def decoder(self, prompts: Sequence[Ids], counts: Sequence[int], limit: int) -> Decoder:
        """`counts[i]` rows for each prompt, of at most `limit` new tokens."""
