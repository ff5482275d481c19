"""How far apart two sets of log-probs are, and what that does to the update."""

import math
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor

from afterword._support.choices import Level
from afterword.errors import UsageError
from afterword.objectives import kl_estimate
from afterword.objectives._tensors import check_choice, check_tokens, masked, per_token

_SIMULATIONS = 999


@dataclass(frozen=True)
class SampleSize:
    """The effective sample size of `count` importance weights."""

    size: float
    count: int
    p_value: float | None  # of a size this small

    @property
    def share(self) -> float:
        return self.size / self.count


@dataclass(frozen=True)
class Mismatch:
    """How far the trainer's log-probs are from the sampler's."""

    k1: float  # estimates of KL(sampler || trainer) per token
    k2: float
    k3: float
    largest: float
    worst: list[tuple[int, int, float]]  # row, position, trainer minus sampler
    p_value: float  # of a mean gap this far from 0


@dataclass(frozen=True)
class Clipping:
    """Shares of all action tokens, by the bound that is crossed and the advantage's sign."""

    high_positive: float
    high_negative: float
    low_positive: float
    low_negative: float
    no_gradient: float  # under the clipped surrogate; counts zero advantages too
    p_value: float | None  # of this many tokens outside the bounds


def effective_sample_size(
    logprobs: Tensor,
    old_logprobs: Tensor,
    response_mask: Tensor,
    level: Level = "sequence",
    *,
    noise: float | None = None,
) -> SampleSize:
    """Compute (sum w)^2 / sum w^2, for the importance weights of tokens or of whole rows.

    Null: token log-ratios are independent N(0, noise^2). With s^2 the variance of a log-weight,
    the share then tends to exp(-s^2). The p-value, given `noise`, is simulated from that null.
    """
    check_choice("level", level, Level)
    gaps, mask = _gaps(logprobs, old_logprobs, response_mask), response_mask.cpu()
    log_weights = gaps.sum(1) if level == "sequence" else gaps[mask]
    size, p_value = float(_size(log_weights)), None
    if noise is not None:
        spread = noise * (mask.sum(1).sqrt() if level == "sequence" else 1)
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randn(len(log_weights), generator=generator) for _ in range(_SIMULATIONS))
        smaller = sum(float(_size(draw * spread)) <= size for draw in draws)
        p_value = (1 + smaller) / (1 + _SIMULATIONS)
    return SampleSize(size, len(log_weights), p_value)


def sliding_sample_size(
    logprobs: Tensor, old_logprobs: Tensor, response_mask: Tensor, window: int, stride: int = 1
) -> Tensor:
    """Compute the sequence-level effective sample size in each window of rows, as a share.

    Its null is `effective_sample_size`'s.
    """
    if not 1 < window <= len(response_mask) or stride < 1:
        raise UsageError(f"window must be from 2 to {len(response_mask)}, and stride positive.")
    log_weights = _gaps(logprobs, old_logprobs, response_mask).sum(1)
    return _size(log_weights.unfold(0, window, stride)) / window


def mismatch(
    trainer_logprobs: Tensor, sampler_logprobs: Tensor, response_mask: Tensor, worst: int = 5
) -> Mismatch:
    """Measure the gap between the trainer's and the sampler's log-probs of the sampled tokens.

    Null: the gaps are independent rounding errors of mean 0, so their t statistic is Student's.
    A sampler with another distribution gives a mean gap of minus their KL.
    """
    gaps, mask = _gaps(trainer_logprobs, sampler_logprobs, response_mask), response_mask.cpu()
    zeros, flat = torch.zeros_like(gaps), gaps[mask]
    k1, k2, k3 = (float(kl_estimate(zeros, gaps, mask, k)[mask].mean()) for k in ("k1", "k2", "k3"))
    order = flat.abs().topk(min(worst, len(flat))).indices
    places = [(row, t, float(gaps[row, t])) for row, t in mask.nonzero()[order].tolist()]
    p_value = 1.0
    if len(flat) > 1 and flat.any():
        t = float(flat.mean().abs() / flat.std() * math.sqrt(len(flat)))
        p_value = float(2 * special.stdtr(len(flat) - 1, -t))
    return Mismatch(k1, k2, k3, float(flat.abs().max()), places, p_value)


def clipping(
    ratio: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    clip_low: float | None,
    clip_high: float | None,
    dual_clip: float | None = None,
    *,
    noise: float | None = None,
) -> Clipping:
    """Measure how often the ratio has left [1 - clip_low, 1 + clip_high].

    Null: token log-ratios are independent N(0, noise^2), so the count outside is binomial.
    """
    advantages = per_token(advantages, response_mask)
    check_tokens(response_mask, ratio=ratio, advantages=advantages)
    ratio, advantages = ratio[response_mask], advantages[response_mask]
    floor, ceiling = 1 - (clip_low or math.inf), 1 + (clip_high or math.inf)
    high, low, positive, negative = ratio > ceiling, ratio < floor, advantages > 0, advantages < 0
    capped = negative & (ratio > (dual_clip or math.inf))
    gone = (high & positive) | (low & negative) | capped | (advantages == 0)
    flags = (high & positive, high & negative, low & positive, low & negative, gone)
    p_value = None
    if noise is not None:
        chance = special.ndtr(-math.log(ceiling) / noise)
        chance += special.ndtr(math.log(floor) / noise) if floor > 0 else 0
        p_value = float(special.bdtrc(int((high | low).sum()) - 1, len(ratio), chance))
    a, b, c, d, e = (int(flag.sum()) / len(ratio) for flag in flags)
    return Clipping(a, b, c, d, e, p_value)


def _gaps(logprobs: Tensor, others: Tensor, mask: Tensor) -> Tensor:
    check_tokens(mask, logprobs=logprobs, other_logprobs=others)
    return masked(logprobs - others, mask).detach().cpu().double()


def _size(log_weights: Tensor) -> Tensor:
    return log_weights.softmax(-1).square().sum(-1).reciprocal()
