"""Losses that a user gives the engine: for each trajectory, or for a whole batch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from afterword import objectives as ops
from afterword.engine.batch import BatchLoss
from afterword.engine.checks import check_loss
from afterword.engine.failed_groups import with_unlikelihood
from afterword.errors import UsageError
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from afterword.objectives.advantages import token_advantages
from afterword.objectives.presets import preset
from afterword.trajectory import Trajectory, action_mask, padded

TrajectoryLoss = Callable[[Trajectory, Tensor], Tensor]


def summed(
    trajectories: Sequence[Trajectory], loss: TrajectoryLoss, policy: Policy, total: Tensor
) -> BatchLoss[Scores]:
    """Make the loss of a micro-batch, which also adds its value to `total`."""

    def of_part(part: list[int], scores: Scores) -> Tensor:
        each = scores.logprobs.split([len(trajectories[index].action_ids) for index in part])
        terms = [
            check_loss(loss(trajectories[index], logprobs), f"trajectory {index}")
            for index, logprobs in zip(part, each, strict=True)
        ]
        value = torch.stack(terms).sum()
        total.add_(value.detach())
        return value

    return BatchLoss(policy, of_part, [total])


def linearised(
    trajectories: Sequence[Trajectory],
    logprobs: list[Tensor],
    loss: Callable[[Tensor, Tensor], Tensor],
) -> tuple[float, tuple[list[Trajectory], TrajectoryLoss]]:
    """Return a whole batch's loss, and trajectories with a loss that has the same gradient."""
    if not trajectories:
        raise UsageError("The batch is empty. Give at least one trajectory.")
    mask = action_mask(trajectories).to(logprobs[0].device)
    with torch.enable_grad():
        table = padded(torch.cat(logprobs), mask).requires_grad_()
        value = check_loss(loss(table, mask), "the batch")
        (gradient,) = torch.autograd.grad(value, table)
    copies = list(map(copy.copy, trajectories))  # as one may be in the batch twice
    slopes = {id(x): row[own] for x, row, own in zip(copies, gradient, mask, strict=True)}
    return value.item(), (copies, lambda x, own: (own * slopes[id(x)]).sum())


def policy_loss(
    algorithm: str,
    trajectories: Sequence[Trajectory],
    *,
    old_logprobs: Sequence[Tensor] | None = None,
    ref_logprobs: Sequence[Tensor] | None = None,
    **changes: Any,
) -> TrajectoryLoss:
    """Return a policy-gradient preset's loss on scored trajectories, for `forward_backward`.

    Advantages come from each one's `reward` and `group`. `changes` are the objective's settings,
    such as `kl_coef`. Both kinds of log-probs come from `Engine.logprobs`: the old ones are needed
    to split a batch into several updates, and the reference's for a KL penalty.
    """
    objective = preset(algorithm).objective.override(**changes)
    _check(objective, trajectories, ref_logprobs is not None)
    mask = action_mask(trajectories)
    sampled = _table([torch.tensor(x.sampler_logprobs) for x in trajectories], mask, "samples")
    old = None if old_logprobs is None else _table(old_logprobs, mask, "old_logprobs")
    reference = None if ref_logprobs is None else _table(ref_logprobs, mask, "ref_logprobs")
    penalties = torch.zeros_like(sampled)
    if reference is not None and objective.kl_coef and objective.kl_placement == "reward":
        kl = objective.kl_estimator, objective.kl_coef
        penalties = ops.kl_in_reward(
            penalties, sampled if old is None else old, reference, mask, *kl
        )
    rewards = torch.tensor([x.reward for x in trajectories], dtype=torch.float64)
    groups = torch.tensor([x.group for x in trajectories])
    advantages, _ = token_advantages(objective, rewards, groups, mask, penalties, None)
    advantages = with_unlikelihood(advantages, objective, trajectories, rewards.tolist())
    weights = ops.token_weights(mask, objective.aggregation, norm_len=objective.norm_len)
    places = {id(x): (index, x) for index, x in enumerate(trajectories)}  # which keeps them alive
    if len(places) < len(trajectories):
        raise UsageError("A trajectory is in the batch twice. Give a copy in its second place.")

    first: dict[int, Tensor] = {}

    def loss(trajectory: Trajectory, logprobs: Tensor) -> Tensor:
        if id(trajectory) not in places:
            raise UsageError("This loss was made for other trajectories. Call policy_loss again.")
        index, _ = places[id(trajectory)]

        def own(table: Tensor) -> Tensor:
            return table[index, None, : len(logprobs)].to(logprobs)

        if old is None:  # the first pass finds them, and any later update is clipped against them
            first.setdefault(index, logprobs.detach()[None])
        terms = ops.token_losses(
            objective,
            logprobs=logprobs[None],
            old_logprobs=first[index] if old is None else own(old),
            advantages=own(advantages),
            response_mask=own(mask).bool(),
            ref_logprobs=None if reference is None else own(reference),
            rollout_logprobs=own(sampled),
            check=False,
        )
        return (terms * own(weights)).sum()

    return loss


def _check(objective: ops.Objective, batch: Sequence[Trajectory], has_reference: bool) -> None:
    if objective.advantage == "gae" or objective.entropy_coef:
        raise UsageError(
            "policy_loss has only log-probs, so it has no critic and no entropy bonus. Choose "
            "another advantage, or use afterword.train."
        )
    if objective.kl_coef and not has_reference:
        raise UsageError(
            f"This algorithm has a kl_coef of {objective.kl_coef:g}. Give kl_coef=0, or "
            "ref_logprobs=engine.logprobs(trajectories, reference=True)."
        )
    if not batch or any(trajectory.reward is None for trajectory in batch):
        raise UsageError("Give each trajectory its `reward`, and leave out any that has none.")


def _table(rows: Sequence[Tensor], mask: Tensor, name: str) -> Tensor:
    if [len(row) for row in rows] != mask.sum(1).tolist():
        raise UsageError(f"{name} must have a log-prob for each action of each trajectory.")
    return padded(torch.cat([row.detach().cpu().double() for row in rows]), mask)
