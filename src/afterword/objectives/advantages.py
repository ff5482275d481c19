"""From rewards to advantages. Rewards and group ids are [B]; per-token tensors are [B, T]."""

import torch
from torch import Tensor

from afterword.errors import UsageError
from afterword.objectives._tensors import check_rows, check_tokens, masked
from afterword.objectives.objective import Objective


def group_advantages(
    rewards: Tensor, group_ids: Tensor, *, normalize: bool = True, eps: float = 1e-4
) -> Tensor:
    """Subtract the group's mean reward; optionally divide by its Bessel std + `eps` (GRPO).

    Equal rewards, and a group of one, give exactly 0.
    """
    centred, sizes, index = _centre(rewards, group_ids)
    if not normalize:
        return centred
    variance = _group_sums(centred.square(), index) / (sizes - 1).clamp(min=1)
    return centred / (variance.sqrt() + eps)


def rloo_advantages(rewards: Tensor, group_ids: Tensor) -> Tensor:
    """Subtract from each reward the mean of the others in its group. A group of one gives 0."""
    centred, sizes, _ = _centre(rewards, group_ids)
    return centred * sizes / (sizes - 1).clamp(min=1)


def reinforce_pp_advantages(
    rewards: Tensor, group_ids: Tensor | None = None, *, normalize: bool = True, eps: float = 1e-8
) -> Tensor:
    """Subtract the batch's mean (or the group's); optionally divide by the batch's std + `eps`."""
    if group_ids is None:
        group_ids = torch.zeros_like(rewards, dtype=torch.long)
    centred, _, _ = _centre(rewards, group_ids)
    if not normalize or len(rewards) == 1:
        return centred
    return centred / (centred.std() + eps)


def gae(
    token_rewards: Tensor, values: Tensor, response_mask: Tensor, *, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Compute generalised advantage estimates and returns (arXiv 1506.02438).

    Time moves at action tokens only: a hole in the mask neither discounts nor stops the reward.
    """
    check_tokens(response_mask, token_rewards=token_rewards, values=values)
    token_rewards, values = masked(token_rewards, response_mask), masked(values, response_mask)
    advantage = next_value = torch.zeros_like(values[:, 0])
    columns = []
    for t in reversed(range(response_mask.shape[1])):
        acted = response_mask[:, t]
        error = token_rewards[:, t] + gamma * next_value - values[:, t]
        advantage = torch.where(acted, error + gamma * lam * advantage, advantage)
        next_value = torch.where(acted, values[:, t], next_value)
        columns.append(advantage)
    advantages = masked(torch.stack(columns[::-1], dim=1), response_mask)
    return advantages, advantages + values


def reward_to_go(token_rewards: Tensor, response_mask: Tensor) -> Tensor:
    """Sum each action's reward and all later ones, undiscounted."""
    check_tokens(response_mask, token_rewards=token_rewards)
    return masked(masked(token_rewards, response_mask).flip(1).cumsum(1).flip(1), response_mask)


def whiten(
    values: Tensor, response_mask: Tensor, *, scale: bool = True, eps: float = 1e-8
) -> Tensor:
    """Centre over all action tokens and, with `scale`, divide by sqrt(Bessel variance + `eps`)."""
    check_tokens(response_mask, values=values)
    actions = values[response_mask]
    shifted = actions - actions[0]  # so that equal values give exactly 0
    centred = shifted - shifted.mean()
    if scale and len(actions) > 1:
        centred = centred * (centred.var() + eps).rsqrt()
    return torch.zeros_like(values).masked_scatter(response_mask, centred)


def broadcast_to_tokens(values: Tensor, response_mask: Tensor) -> Tensor:
    """Give each action token its row's value, and the padding 0."""
    check_tokens(response_mask)
    check_rows("values", values, len(response_mask))
    return masked(values[:, None], response_mask)


def terminal_rewards(rewards: Tensor, response_mask: Tensor) -> Tensor:
    """Put each row's reward on its last action token."""
    spread = broadcast_to_tokens(rewards, response_mask)
    return masked(spread, response_mask.cumsum(1) == response_mask.sum(1, keepdim=True))


def overlong_penalty(lengths: Tensor, limit: int, buffer: int) -> Tensor:
    """Compute DAPO's length penalty: 0 to `limit - buffer` tokens, then linear to -1 at `limit`."""
    if not 0 < buffer <= limit:
        raise UsageError(f"The overlong buffer must be from 1 to {limit} tokens; found {buffer}.")
    return ((limit - buffer - lengths) / buffer).clamp(-1, 0)


def _centre(rewards: Tensor, group_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each reward minus its group's mean, with that group's size and dense index."""
    check_rows("rewards", rewards)
    check_rows("group_ids", group_ids, len(rewards))
    if not rewards.is_floating_point():
        raise UsageError(f"rewards must be floating point; found {rewards.dtype}.")
    _, index, counts = group_ids.unique(return_inverse=True, return_counts=True)
    # Measured from the group's best, equal rewards are all 0 and their mean cannot round.
    best = torch.zeros_like(rewards).scatter_reduce(0, index, rewards, "amax", include_self=False)
    shifted = rewards - best[index].detach()
    sizes = counts[index].to(rewards.dtype)
    return shifted - _group_sums(shifted, index) / sizes, sizes, index


def _group_sums(values: Tensor, index: Tensor) -> Tensor:
    return torch.zeros_like(values).index_add(0, index, values)[index]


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
            scalars = group_advantages(totals, group_ids, normalize=normalize)
            return broadcast_to_tokens(scalars, mask), None
        case "rloo":
            scalars = rloo_advantages(totals, group_ids)
            advantages = broadcast_to_tokens(scalars, mask)
        case "gae":
            assert values is not None
            token_rewards = terminal_rewards(rewards, mask) + penalties
            advantages, returns = gae(
                token_rewards, values, mask, gamma=objective.gamma, lam=objective.lam
            )
        case _:
            if objective.advantage == "reinforce_pp_group":
                rewards = group_advantages(rewards, group_ids, normalize=False)
            to_go = reward_to_go(terminal_rewards(rewards, mask) + penalties, mask)
            return whiten(to_go, mask, scale=normalize), None
    return whiten(advantages, mask) if normalize else advantages, returns
