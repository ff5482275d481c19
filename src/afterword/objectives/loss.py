"""An objective's choices, put together. Training and `loss_function` both run `token_losses`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from afterword.errors import UsageError
from afterword.objectives import surrogates
from afterword.objectives.aggregation import aggregate
from afterword.objectives.kl import kl_estimate
from afterword.objectives.objective import Objective
from afterword.objectives.presets import preset

# These shape the advantages or need more than log-probs, so they never reach the policy loss.
OUTSIDE_THE_LOSS = frozenset(
    {
        "advantage",
        "normalize_advantages",
        "gamma",
        "lam",
        "value_coef",
        "value_clip",
        "entropy_coef",
    }
)


def token_losses(
    objective: Objective,
    *,
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    ref_logprobs: Tensor | None = None,
    rollout_logprobs: Tensor | None = None,
    kl_weights: Tensor | None = None,
    check: bool = True,
) -> Tensor:
    """Compute the surrogate, plus any KL term in the loss, per token: [B, T], 0 in the padding."""
    mask = response_mask
    ratio = surrogates.probability_ratio(logprobs, old_logprobs, mask, objective.ratio, check=check)
    clip: dict[str, Any] = {"clip_low": objective.clip_low, "clip_high": objective.clip_high}
    match objective.surrogate:
        case "clipped":
            losses = surrogates.clipped_surrogate(
                ratio, advantages, mask, **clip, dual_clip=objective.dual_clip, check=check
            )
        case "plain":
            losses = surrogates.plain_surrogate(ratio, advantages, mask, check=check)
        case "reinforce":
            losses = surrogates.reinforce_surrogate(logprobs, advantages, mask, check=check)
        case "cispo":
            losses = surrogates.cispo_surrogate(
                ratio, logprobs, advantages, mask, **clip, check=check
            )
    if objective.importance_cap is not None:
        if rollout_logprobs is None:
            raise UsageError("This loss has an importance_cap: pass rollout_logprobs.")
        cap, level = objective.importance_cap, objective.importance_level
        losses = losses * surrogates.importance_weights(
            old_logprobs, rollout_logprobs, mask, cap=cap, level=level, check=check
        )
    return plus_kl(objective, losses, logprobs, ref_logprobs, mask, kl_weights, check=check)


def plus_kl(
    objective: Objective,
    losses: Tensor,
    logprobs: Tensor,
    ref_logprobs: Tensor | None,
    mask: Tensor,
    kl_weights: Tensor | None,
    *,
    check: bool = True,
) -> Tensor:
    """Add the objective's KL term to per-token losses, if it has one in the loss."""
    if objective.kl_coef and objective.kl_placement == "loss":
        if ref_logprobs is None:
            raise UsageError("This loss has a KL term: pass ref_logprobs, or set kl_coef=0.")
        losses = losses + objective.kl_coef * kl_estimate(
            logprobs, ref_logprobs, mask, objective.kl_estimator, weights=kl_weights, check=check
        )
    return losses


def scalar_loss(objective: Objective) -> Callable[..., Tensor]:
    """Return a function that aggregates the objective's `token_losses` to a scalar."""

    def loss(
        *,
        logprobs: Tensor,
        old_logprobs: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        ref_logprobs: Tensor | None = None,
        rollout_logprobs: Tensor | None = None,
        kl_weights: Tensor | None = None,
    ) -> Tensor:
        losses = token_losses(
            objective,
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            advantages=advantages,
            response_mask=response_mask,
            ref_logprobs=ref_logprobs,
            rollout_logprobs=rollout_logprobs,
            kl_weights=kl_weights,
        )
        return aggregate(losses, response_mask, objective.aggregation, norm_len=objective.norm_len)

    return loss


def loss_function(name: str, **overrides: Any) -> Callable[..., Tensor]:
    """Return a preset's policy loss, as a function from tensors to a scalar.

    It takes the keywords `logprobs`, `old_logprobs`, `advantages` ([B] or [B, T]) and
    `response_mask`, and where needed `ref_logprobs`, `rollout_logprobs` and `kl_weights`.
    """
    if ignored := sorted(OUTSIDE_THE_LOSS & overrides.keys()):
        raise UsageError(f"{ignored[0]} would be ignored: it acts outside the policy loss.")
    objective = preset(name).objective
    if objective.aggregation != "fixed_length" and "aggregation" not in overrides:
        # A caller that loops over presets passes its token limit to all of them.
        overrides.pop("norm_len", None)
    return scalar_loss(objective.override(**overrides))
