"""Probability ratios, and the per-token losses built on them. All tensors are [B, T].

Nothing here averages: see `aggregation`. `check=False` skips the checks that read values.
"""

import math

import torch
from torch import Tensor

from afterword._support.choices import Level, Ratio
from afterword.objectives._tensors import bounded, check_choice, check_tokens, masked, per_token


def probability_ratio(
    logprobs: Tensor,
    old_logprobs: Tensor,
    response_mask: Tensor,
    kind: Ratio = "token",
    *,
    check: bool = True,
) -> Tensor:
    """Compute the ratio of current to old probability; 1 in the padding.

    `sequence` is the row's geometric mean (GSPO). `sequence_token` has that value, and a gradient
    that reaches only the token's own log-prob.
    """
    check_choice("ratio", kind, Ratio)
    check_tokens(response_mask, check, logprobs=logprobs, old_logprobs=old_logprobs)
    log_ratio = masked(logprobs - old_logprobs.detach(), response_mask)
    if kind != "token":
        row_mean = log_ratio.sum(1, keepdim=True) / response_mask.sum(1, keepdim=True)
        if kind == "sequence_token":
            row_mean = row_mean.detach() + (log_ratio - log_ratio.detach())
        log_ratio = masked(row_mean, response_mask)
    return bounded(log_ratio).exp()


def clipped_surrogate(
    ratio: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    *,
    clip_low: float | None,
    clip_high: float | None,
    dual_clip: float | None = None,
    check: bool = True,
) -> Tensor:
    """Compute PPO's -min(rA, clip(r) A). `dual_clip` c bounds it at -cA where A < 0."""
    advantages = _checked(advantages, response_mask, check, ratio=ratio)
    ratio = masked(ratio, response_mask)
    gain = torch.minimum(ratio * advantages, _clip(ratio, clip_low, clip_high) * advantages)
    if dual_clip is not None:
        gain = torch.where(advantages < 0, torch.maximum(gain, dual_clip * advantages), gain)
    return -gain


def plain_surrogate(
    ratio: Tensor, advantages: Tensor, response_mask: Tensor, *, check: bool = True
) -> Tensor:
    """Compute the importance-weighted policy gradient, -rA."""
    return -_checked(advantages, response_mask, check, ratio=ratio) * masked(ratio, response_mask)


def reinforce_surrogate(
    logprobs: Tensor, advantages: Tensor, response_mask: Tensor, *, check: bool = True
) -> Tensor:
    """Compute REINFORCE's -A logprob. Only its gradient has meaning."""
    advantages = _checked(advantages, response_mask, check, logprobs=logprobs)
    return -advantages * masked(logprobs, response_mask)


def cispo_surrogate(
    ratio: Tensor,
    logprobs: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    *,
    clip_low: float | None,
    clip_high: float | None,
    check: bool = True,
) -> Tensor:
    """Compute CISPO's -sg(clip(r)) A logprob: the weight is clipped, and no gradient is lost."""
    check_tokens(response_mask, check, ratio=ratio)
    weight = masked(_clip(ratio.detach(), clip_low, clip_high), response_mask)
    return weight * reinforce_surrogate(logprobs, advantages, response_mask, check=check)


def importance_weights(
    old_logprobs: Tensor,
    rollout_logprobs: Tensor,
    response_mask: Tensor,
    *,
    cap: float,
    level: Level = "token",
    check: bool = True,
) -> Tensor:
    """Compute min(exp(old - sampler), cap), without gradient, to correct a sampler's mismatch."""
    check_choice("level", level, Level)
    check_tokens(response_mask, check, old_logprobs=old_logprobs, rollout_logprobs=rollout_logprobs)
    log_weight = masked(old_logprobs - rollout_logprobs, response_mask).detach()
    if level == "sequence":
        log_weight = log_weight.sum(1, keepdim=True)
    return masked(bounded(log_weight).exp().clamp(max=cap), response_mask)


def _checked(advantages: Tensor, mask: Tensor, check: bool, **tensors: Tensor) -> Tensor:
    advantages = per_token(advantages, mask)
    check_tokens(mask, check, advantages=advantages, **tensors)
    return masked(advantages, mask)


def _clip(ratio: Tensor, low: float | None, high: float | None) -> Tensor:
    floor = -math.inf if low is None else 1 - low
    return ratio.clamp(floor, math.inf if high is None else 1 + high)
