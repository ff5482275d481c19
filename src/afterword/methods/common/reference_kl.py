"""The KL penalty's inputs: reference log-probs, thinking weights, and the KL metrics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from afterword.chat.thinking import Thinking
from afterword.engine.batch import TrainBatch
from afterword.engine.engine import Engine
from afterword.errors import UsageError
from afterword.model.policy import Policy
from afterword.objectives import kl_estimate
from afterword.rollouts.summary import Metrics
from afterword.settings.online import KLSettings
from afterword.trajectory import padded


def check_thinking_has_kl(settings: KLSettings, kl_coef: float) -> None:
    """Refuse a think_kl_weight where there is no KL penalty for it to weight."""
    if settings.think_kl_weight != 1 and not kl_coef:
        raise UsageError("think_kl_weight would be ignored: it needs a kl_coef above 0.")


class ReferenceKL:
    """One batch's reference log-probs, and each token's weight in the KL penalty."""

    def __init__(
        self,
        engine: Engine,
        reference: Policy,
        batch: TrainBatch,
        thinking: Thinking,
        inner_weight: float,
    ) -> None:
        self.mask = batch.mask
        (self.logprobs,) = engine.measure(batch, policy=reference)
        self.marks = [thinking.episode_marks(x) for x in batch.trajectories]
        flat = torch.tensor([flag for marks in self.marks for flag in marks.inside])
        flags = padded(flat.to(self.logprobs), self.mask)
        self.inside = flags.bool()
        self.weights = torch.where(self.inside, inner_weight, torch.ones_like(flags))
        self.is_weighted = inner_weight != 1

    def metrics(self, logprobs: Tensor, indices: Sequence[int]) -> Metrics:
        """Measure the KL from the reference of the policy that sampled the batch.

        `logprobs` is known only for the trajectories at `indices`.
        """
        mask = torch.zeros_like(self.mask)
        mask[indices] = self.mask[indices]
        k1, k3 = (kl_estimate(logprobs, self.logprobs, mask, k, check=False) for k in ("k1", "k3"))
        metrics = {
            "kl": masked_mean(k3, mask),
            "kl/sequence": masked_mean(k1.sum(1), mask.any(1)),
        }
        spans = sum(marks.spans for marks in self.marks)
        if spans or self.is_weighted:
            left_open = sum(marks.left_open for marks in self.marks)
            metrics |= {
                "think/tokens": masked_mean(self.inside.float(), self.mask),
                "think/unclosed": left_open / spans if spans else None,
                "think/kl_inside": masked_mean(k3, mask & self.inside),
                "think/kl_outside": masked_mean(k3, mask & ~self.inside),
            }
        return metrics


def masked_mean(values: Tensor, mask: Tensor) -> float | None:
    return float(values[mask].mean()) if mask.any() else None
