"""The reward `memory`: BLEU and embedding cosines, against the answer and the earlier turns."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from afterword.rewards.reward import LocalFunction

Ids = Sequence[int]
_HISTORY_DECAY = 0.2
_SMOOTHING = 5  # the paper's K


class MemoryReward(LocalFunction):
    """The `memory` reward, in TRL's signature. It is checked before the model loads."""

    __name__ = "memory"

    def attach(self, encode: Callable[[Sequence[str]], Iterable[Ids]], embeddings: Tensor) -> None:
        """Take the tokenizer's `encode` and the embeddings, once the model has loaded."""
        # A copy: embeddings that trained could learn to please the reward.
        self.encode, self.embeddings = encode, embeddings.detach().to("cpu", copy=True)

    def __call__(
        self,
        completions_without_thinking: list[str],
        answer: list[str],
        history: list[list[dict[str, Any]]],
        mode: list[str],
    ) -> list[float]:
        means: dict[str, Tensor] = {}

        def embed(text: str) -> Tensor:
            if text not in means:
                (ids,) = self.encode([text])
                means[text] = self.embeddings[list(ids)].float().sum(0) / max(len(ids), 1)
            return means[text]

        turns = zip(completions_without_thinking, answer, history, mode, strict=True)
        return [self._score(embed, text.strip(), *rest) for text, *rest in turns]

    def _score(self, embed: Callable[[str], Tensor], text: str, *turn: Any) -> float:
        reference, history, mode = turn
        earlier = [f"{x['query']} {(x['answer'] or '').strip()}".strip() for x in history]

        def closeness(other: Tensor) -> float:
            return max(0.0, float(torch.cosine_similarity(embed(text), other, 0)))

        to_saved = closeness(embed(earlier[-1 if mode == "standard" else 0]))
        to_reference, summary = closeness(embed(reference)), None
        for turn_text in earlier[1:] if mode == "long-range" else earlier[:-1]:
            newer = embed(turn_text)
            summary = newer if summary is None else newer.lerp(summary, _HISTORY_DECAY)
        if mode == "negative":
            cosine = (1 - to_saved + to_reference) / 2
        elif summary is None:
            cosine = (to_saved + to_reference) / 2
        else:
            to_history = closeness(summary) if mode == "standard" else 1 - closeness(summary)
            cosine = 0.5 * to_saved + 0.3 * to_reference + 0.2 * to_history
        return (bleu(*self.encode([text, reference])) + cosine) / 2


def bleu(ids: Ids, reference: Ids) -> float:
    """Compute BLEU over unigrams and bigrams, with Chen and Cherry's (2014) smoothing 4."""
    unigrams = (Counter(ids) & Counter(reference)).total()
    if not unigrams:
        return 0.0
    precisions = [unigrams / len(ids)]
    if len(ids) > 1:
        bigrams = (Counter(pairwise(ids)) & Counter(pairwise(reference))).total()
        smoothed = 1 / (2 * _SMOOTHING / math.log(len(ids)))
        precisions.append((bigrams or smoothed) / (len(ids) - 1))
    brevity = math.exp(min(1 - len(reference) / len(ids), 0))
    return brevity * math.exp(math.fsum(0.5 * math.log(x) for x in precisions))


def with_memory_reward(rewards: list[Any]) -> tuple[list[Any], MemoryReward | None]:
    """Replace the name `memory` with a MemoryReward, the default where no reward is given."""
    if rewards and "memory" not in rewards:
        return rewards, None
    reward = MemoryReward()
    return [reward if source == "memory" else source for source in rewards or ["memory"]], reward
