"""Learn from groups in which every completion failed, which a group's baseline leaves at 0.

The policy's chance of a better reply is at most the probability that it has left for replies not
in the group. The unlikelihood term raises the log of that. It is strong where the policy is sure
of a wrong reply, and vanishes where replies are many and each is unlikely, as long ones are.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from afterword.objectives import Objective, broadcast_to_tokens
from afterword.trajectory import Trajectory, action_mask

_LEAST_LEFT = 0.05  # bounds the term, as a sampler's log-probs may be rounded or stale
_NEGLIGIBLE = 1e-3  # beside advantages of about 1


def failed_groups(trajectories: Sequence[Trajectory]) -> list[list[int]]:
    """List, by index, the groups that all have their task's lowest reward in this batch.

    Only a higher reward in the batch shows that this is a failure.
    """
    groups: dict[int, list[int]] = defaultdict(list)
    for index, trajectory in enumerate(trajectories):
        if trajectory.reward is not None:
            groups[trajectory.group].append(index)
    rewards = _rewards_by_task(trajectories, [x.reward for x in trajectories])
    lowest = {task: min(seen) for task, seen in rewards.items() if len(seen) > 1}

    def has_failed(index: int) -> bool:
        return trajectories[index].reward == lowest.get(trajectories[index].task)

    return [x for x in groups.values() if len(x) > 1 and all(map(has_failed, x))]


def unlikelihood_advantages(trajectories: Sequence[Trajectory]) -> list[float]:
    """Return the advantages of the unlikelihood term, which are 0 outside failed groups.

    Their gradient is a group's size times that of log(1 - W), where W is the total probability of
    its distinct replies.
    """
    advantages = [0.0] * len(trajectories)
    for indices in failed_groups(trajectories):
        group = [trajectories[index] for index in indices]
        if not _are_rivals(group):
            continue
        counts = Counter(x.response_ids for x in group)
        chances = {x.response_ids: _chance(x) for x in group}
        left = max(1 - math.fsum(chances.values()), _LEAST_LEFT)
        for index, trajectory in zip(indices, group, strict=True):
            reply = trajectory.response_ids
            advantages[index] = -len(group) * chances[reply] / counts[reply] / left
    return advantages


def lone_unlikelihood_advantages(
    trajectories: Sequence[Trajectory], rewards: Sequence[float], is_normalised: bool
) -> list[float]:
    """Return the term's advantages where a critic is the baseline, so that each sample is alone.

    Among graded rewards one is always the lowest. So a sample has failed only if its task has just
    two rewards in the batch. Their difference scales the term, unless advantages are normalised.
    """
    seen = _rewards_by_task(trajectories, rewards)

    def advantage(trajectory: Trajectory, reward: float) -> float:
        levels = seen[trajectory.task]
        if len(levels) != 2 or reward == max(levels) or not _are_rivals([trajectory]):
            return 0.0
        chance = _chance(trajectory)
        scale = 1.0 if is_normalised else max(levels) - reward
        return -scale * chance / max(1 - chance, _LEAST_LEFT)

    return list(map(advantage, trajectories, rewards))


def with_unlikelihood(
    advantages: Tensor,
    objective: Objective,
    trajectories: Sequence[Trajectory],
    rewards: Sequence[float],
) -> Tensor:
    """Add the objective's unlikelihood term, if it has one, to the rewards' [B, T] advantages."""
    coef = objective.choices().get("unlikelihood_coef")
    if not coef:
        return advantages
    if objective.advantage == "gae":
        terms = lone_unlikelihood_advantages(trajectories, rewards, objective.normalize_advantages)
        # Without a baseline it also lowers what all replies share, and they soon lose their end.
        extra = coef * (advantages.new_tensor(terms) - fmean(terms))
    else:
        extra = coef * advantages.new_tensor(unlikelihood_advantages(trajectories))
    # Far too small a term to matter would still cost a backward pass.
    extra[extra.abs() < _NEGLIGIBLE] = 0
    return advantages + broadcast_to_tokens(extra, action_mask(trajectories))


def _rewards_by_task(
    trajectories: Sequence[Trajectory], rewards: Sequence[float | None]
) -> dict[str, set[float]]:
    seen: dict[str, set[float]] = defaultdict(set)
    for trajectory, reward in zip(trajectories, rewards, strict=True):
        if reward is not None:
            seen[trajectory.task].add(reward)
    return seen


def _chance(reply: Trajectory) -> float:
    return math.exp(math.fsum(reply.sampler_logprobs))


def _are_rivals(group: Sequence[Trajectory]) -> bool:
    """Check that these are single replies to one prompt, so that their probabilities add up."""
    return all(
        x.prompt_ids == group[0].prompt_ids
        and not x.earlier
        and len(x.response_ids) == len(x.action_ids) == len(x.sampler_logprobs)
        for x in group
    )
