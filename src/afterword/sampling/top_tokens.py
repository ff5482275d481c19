"""Record the sampler's likeliest tokens at each position, for score centring."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from afterword.trajectory import SamplerRecord


@dataclass(frozen=True)
class TopTokens:
    """A `Recorder` of the `k` likeliest ids and their log-probs, which a server can also give."""

    k: int
    draws = 0

    def at_token(
        self, logits: Tensor, hidden: Tensor | None, uniforms: Tensor
    ) -> dict[str, Tensor]:
        best, ids = logits.topk(min(self.k, logits.shape[1]))
        return {"ids": ids, "logprobs": best - logits.logsumexp(-1, keepdim=True)}

    def record(self, tokens: Sequence[dict[str, Tensor]], vocabulary: int) -> SamplerRecord:
        tensors = {name: torch.stack([x[name] for x in tokens]).cpu() for name in tokens[0]}
        return SamplerRecord(kind="top", tensors=tensors, vocabulary=vocabulary)
