"""Per-token estimates of KL(policy || reference), from the sampled tokens alone."""

from torch import Tensor

from afterword._support.choices import KLEstimator
from afterword.objectives._tensors import bounded, check_choice, check_tokens, masked


def kl_estimate(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    response_mask: Tensor,
    estimator: KLEstimator,
    *,
    weights: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Estimate KL(policy || reference) at each token.

    With d = reference - logprob: k1 = -d, k2 = d^2 / 2, k3 = e^d - d - 1, abs = |d|.

    As losses on fresh samples, k1 has no expected gradient, k3 has that of the *forward* KL, and
    k2 that of the reverse KL. `reverse` is sg(-d) logprob: k2's gradient, and a meaningless value.
    """
    check_choice("KL estimator", estimator, KLEstimator)
    check_tokens(
        response_mask, check, logprobs=logprobs, ref_logprobs=ref_logprobs, kl_weights=weights
    )
    gap = masked(ref_logprobs.detach() - logprobs, response_mask)
    match estimator:
        case "k1":
            estimate = -gap
        case "k2":
            estimate = gap.square() / 2
        case "k3":
            estimate = bounded(gap).expm1() - bounded(gap)
        case "abs":
            estimate = gap.abs()
        case "reverse":
            estimate = -gap.detach() * masked(logprobs, response_mask)
    return estimate if weights is None else estimate * masked(weights, response_mask).to(gap.dtype)


def kl_in_reward(
    token_rewards: Tensor,
    old_logprobs: Tensor,
    ref_logprobs: Tensor,
    response_mask: Tensor,
    estimator: KLEstimator,
    coef: float,
    *,
    weights: Tensor | None = None,
) -> Tensor:
    """Subtract `coef` times the KL estimate from the token rewards, without gradient."""
    check_tokens(response_mask, token_rewards=token_rewards)
    penalty = kl_estimate(old_logprobs, ref_logprobs, response_mask, estimator, weights=weights)
    return masked(token_rewards - coef * penalty, response_mask).detach()


def adapted_kl_coef(coef: float, kl: float, target: float, rate: float = 0.1) -> float:
    """Move `coef` one step of the proportional controller of arXiv 1909.08593, section 2.2."""
    return coef * (1 + rate * min(max(kl / target - 1, -0.2), 0.2))
