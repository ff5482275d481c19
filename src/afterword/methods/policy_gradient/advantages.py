"""From a batch's rewards to an advantage for each token, as an objective prescribes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from afterword import objectives as ops
from afterword.errors import UsageError
from afterword.objectives import Objective
from afterword.objectives._tensors import check_tokens, masked, per_token
from afterword.user_code.containment import contained
from afterword.user_code.functions import Signature, describe, name_of

ADVANTAGE_ARGUMENTS = ["rewards", "group_ids", "response_mask"]


def token_advantages(
    objective: Objective,
    rewards: Tensor,
    group_ids: Tensor,
    mask: Tensor,
    penalties: Tensor,
    values: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Compute advantages and the critic's targets. `penalties` is each token's KL penalty."""
    returns, normalize = None, objective.normalize_advantages
    totals = rewards + penalties.sum(1)
    match objective.advantage:
        case "group":
            scalars = ops.group_advantages(totals, group_ids, normalize=normalize)
            return ops.broadcast_to_tokens(scalars, mask), None
        case "rloo":
            scalars = ops.rloo_advantages(totals, group_ids)
            advantages = ops.broadcast_to_tokens(scalars, mask)
        case "gae":
            assert values is not None
            token_rewards = ops.terminal_rewards(rewards, mask) + penalties
            advantages, returns = ops.gae(
                token_rewards, values, mask, gamma=objective.gamma, lam=objective.lam
            )
        case _:
            if objective.advantage == "reinforce_pp_group":
                rewards = ops.group_advantages(rewards, group_ids, normalize=False)
            to_go = ops.reward_to_go(ops.terminal_rewards(rewards, mask) + penalties, mask)
            return ops.whiten(to_go, mask, scale=normalize), None
    return ops.whiten(advantages, mask) if normalize else advantages, returns


def own_advantages(
    function: Callable[..., Any], rewards: Tensor, group_ids: Tensor, mask: Tensor
) -> Tensor:
    """Call the user's advantage function, and return its checked result as [B, T]."""
    copies = [tensor.clone() for tensor in (rewards, group_ids, mask)]
    offered = dict(zip(ADVANTAGE_ARGUMENTS, copies, strict=True))
    try:
        with contained():
            result = torch.as_tensor(function(**Signature(function).select(offered)))
        advantages = per_token(result.detach().to(rewards), mask)
        check_tokens(mask, advantages=advantages)
    except Exception as error:
        raise UsageError(
            f"The advantage function {name_of(function)} failed: {describe(error)}"
        ) from error
    return masked(advantages, mask)
