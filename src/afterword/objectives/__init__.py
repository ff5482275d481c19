"""The mathematics of the updates, as pure functions on tensors. Needs torch alone.

Per-token tensors are [B, T] and per-row ones [B]. The mask is boolean and may have holes. Whatever
sits at a masked position, NaN included, changes no value and no gradient.
"""

from afterword.objectives.advantages import (
    broadcast_to_tokens,
    gae,
    group_advantages,
    overlong_penalty,
    reinforce_pp_advantages,
    reward_to_go,
    rloo_advantages,
    terminal_rewards,
    whiten,
)
from afterword.objectives.aggregation import aggregate, naive_microbatch_weights, token_weights
from afterword.objectives.distillation import reverse_kl
from afterword.objectives.ilql import ILQLTerms, ilql_terms, standardised_returns
from afterword.objectives.kl import adapted_kl_coef, kl_estimate, kl_in_reward
from afterword.objectives.loss import loss_function, token_losses
from afterword.objectives.objective import Objective
from afterword.objectives.preferences import dpo_losses, reward_model_losses
from afterword.objectives.presets import PRESETS, Preset
from afterword.objectives.surrogates import (
    cispo_surrogate,
    clipped_surrogate,
    importance_weights,
    plain_surrogate,
    probability_ratio,
    reinforce_surrogate,
)
from afterword.objectives.value import explained_variance, value_loss

__all__ = [
    "PRESETS",
    "ILQLTerms",
    "Objective",
    "Preset",
    "adapted_kl_coef",
    "aggregate",
    "broadcast_to_tokens",
    "cispo_surrogate",
    "clipped_surrogate",
    "dpo_losses",
    "explained_variance",
    "gae",
    "group_advantages",
    "ilql_terms",
    "importance_weights",
    "kl_estimate",
    "kl_in_reward",
    "loss_function",
    "naive_microbatch_weights",
    "overlong_penalty",
    "plain_surrogate",
    "probability_ratio",
    "reinforce_pp_advantages",
    "reinforce_surrogate",
    "reverse_kl",
    "reward_model_losses",
    "reward_to_go",
    "rloo_advantages",
    "standardised_returns",
    "terminal_rewards",
    "token_losses",
    "token_weights",
    "value_loss",
    "whiten",
]
