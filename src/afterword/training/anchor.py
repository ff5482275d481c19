"""The pull towards the starting model: its log-probs, the thinking weights and the KL's metrics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from afterword.errors import UsageError
from afterword.objectives import kl_estimate
from afterword.policy.policy import Policy
from afterword.rollouts.summary import Metrics
from afterword.rollouts.thinking import Thinking
from afterword.settings.train import OnlineSettings
from afterword.training.passes import Passes
from afterword.trajectory import padded


def check_thinking_has_kl(settings: OnlineSettings, kl_coef: float) -> None:
    if settings.think_kl_weight != 1 and not kl_coef:
        raise UsageError("think_kl_weight would be ignored: it needs a kl_coef above 0.")


class Anchor:
    """One batch's view of the reference model."""

    def __init__(
        self, reference: Policy, passes: Passes, thinking: Thinking, inner_weight: float
    ) -> None:
        self.mask = passes.mask
        (self.logprobs,) = passes.measure(reference, range(len(passes.rows)))
        self.marks = [thinking.episode_marks(row) for row in passes.rows]
        flat = torch.tensor([flag for marks in self.marks for flag in marks.inside])
        flags = padded(flat.to(self.logprobs), self.mask)
        self.inside = flags.bool()
        self.weights = torch.where(self.inside, inner_weight, torch.ones_like(flags))
        self.is_weighted = inner_weight != 1

    def metrics(self, logprobs: Tensor, indices: Sequence[int]) -> Metrics:
        """Of the policy that sampled the batch. `logprobs` is known for the rows `indices`."""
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
