"""The policy-gradient learner: a batch of scored trajectories in, each update's losses out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from afterword import objectives as ops
from afterword._support import seeds
from afterword.chat.thinking import Thinking
from afterword.engine.engine import Engine
from afterword.engine.failed_groups import with_unlikelihood
from afterword.methods.common.reference_kl import ReferenceKL
from afterword.methods.common.reward_scales import RewardScales
from afterword.methods.common.teacher import Teacher
from afterword.methods.policy_gradient.advantages import own_advantages
from afterword.methods.policy_gradient.batch import BatchTables
from afterword.methods.policy_gradient.centring import CentredLoss
from afterword.methods.policy_gradient.loss import PolicyLoss
from afterword.methods.policy_gradient.settings import LearnerSettings
from afterword.objectives import Objective
from afterword.objectives.advantages import token_advantages
from afterword.rollouts.summary import Metrics, mean
from afterword.training.method import Learner
from afterword.trajectory import Trajectory
from afterword.user_code.functions import Signature

LOSS_ARGUMENTS = [
    "logprobs",
    "old_logprobs",
    "advantages",
    "response_mask",
    "ref_logprobs",
    "rollout_logprobs",
    "kl_weights",
    "kl_coef",
]
_MEASURED = "loss mismatch/max mismatch/mean clip/fraction clip/low clip/high kl kl/sequence"


class PolicyGradient(Learner):
    """A learner that computes a batch's advantages, then updates once for each minibatch."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        settings: LearnerSettings,
        thinking: Thinking,
        own_loss: Callable[..., Tensor] | None = None,
        own_advantages: Callable[..., Tensor] | None = None,
    ) -> None:
        self.engine, self.objective, self.settings = engine, objective, settings
        self.thinking = thinking
        self.own_loss, self.own_advantages = own_loss, own_advantages
        wants_reference = own_loss is not None and "ref_logprobs" in Signature(own_loss).required
        if objective.kl_coef or wants_reference:
            self.reference = engine.policy.frozen_copy()
        self.critic: nn.Module | None = None
        self.teacher: Teacher | None = None
        self.scales = RewardScales()

    def learn_from(self, teacher: Teacher, coef: float) -> None:
        """Add `coef` times the teacher's log-prob less the sampler's to each token's advantage."""
        self.teacher, self.teacher_coef, self.models = teacher, coef, [teacher.policy]

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        metrics: Metrics = dict.fromkeys(_MEASURED.split()) | {"tokens/trained": 0}
        trajectories = [x for x in trajectories if x.reward is not None]
        minibatches = list(self._minibatches(trajectories, step))
        if not minibatches:
            return metrics
        batch = self._prepare(BatchTables(trajectories, self.engine), minibatches)
        batch.record_advantages({index for part in minibatches for index in part})
        kind = CentredLoss if self.settings.centres else PolicyLoss
        loss, history = kind(batch, self.objective, self.critic, self.own_loss), []
        for number, indices in enumerate(minibatches):
            history.append(loss.backward(indices, is_first=number == 0))
            self.engine.optim_step()
        metrics |= {name: mean(each[name] for each in history) for name in history[0]}
        metrics |= {"tokens/trained": sum(x["tokens/trained"] for x in history)} | batch.metrics()
        if target := self.settings.updates.kl_target:
            metrics["kl/coef"] = self.objective.kl_coef
            coef = ops.adapted_kl_coef(self.objective.kl_coef, metrics["kl/sequence"], target)
            self.objective = replace(self.objective, kl_coef=coef)
        return metrics

    def _prepare(self, batch: BatchTables, minibatches: list[list[int]]) -> BatchTables:
        """Compute the reference's and the old log-probs, where needed, and the advantages."""
        objective, weight = self.objective, self.settings.kl.think_kl_weight
        reference_kl = None
        if self.reference:
            reference_kl = ReferenceKL(self.engine, self.reference, batch, self.thinking, weight)
        batch.reference_kl, penalties = reference_kl, batch.zeros()
        kl_is_reward = bool(objective.kl_coef) and objective.kl_placement == "reward"
        if self.critic or kl_is_reward or self.own_loss:
            batch.measure(range(len(batch.trajectories)), self.critic)
        if reference_kl and kl_is_reward:
            tables = penalties, batch.old_logprobs, reference_kl.logprobs, batch.mask
            kl = objective.kl_estimator, objective.kl_coef
            penalties = ops.kl_in_reward(*tables, *kl, weights=reference_kl.weights)

        scales = self.scales.update(batch.trajectories)
        rewards = [own.apply(x.reward) for x, own in zip(batch.trajectories, scales, strict=True)]
        # In float64 on the host: they are few numbers, and rewards may differ in a far digit.
        advantages, returns = self.advantages(
            torch.tensor(rewards, dtype=torch.float64),
            torch.tensor([x.group for x in batch.trajectories]),
            batch.mask.cpu(),
            penalties.cpu().double(),
            None if batch.values is None else batch.values.cpu().double(),
        )
        if not self.own_advantages:
            advantages = with_unlikelihood(advantages, objective, batch.trajectories, rewards)
        batch.advantages = advantages.to(penalties)
        batch.returns = None if returns is None else returns.to(penalties)
        if self.teacher:  # after any whitening, and with no credit for later tokens
            graded = self.teacher.logprobs(batch)
            gaps = graded - batch.sampler_logprobs
            batch.advantages = batch.advantages + self.teacher_coef * gaps
            batch.teacher_metrics = self.teacher.metrics(graded, batch)

        # With no other term in the loss, an advantage of zero gives a gradient of zero.
        kl_is_loss = objective.kl_coef and not kl_is_reward
        has_others = kl_is_loss or objective.entropy_coef or self.critic or self.own_loss
        batch.needs_gradient = [bool(has_others or x) for x in batch.advantages.any(1).tolist()]
        # The first update finds its own old log-probs; the others' must be taken before it.
        later = {i for part in minibatches[1:] for i in part if batch.needs_gradient[i]}
        batch.measure(later - {*minibatches[0]})
        return batch

    def advantages(
        self,
        rewards: Tensor,
        groups: Tensor,
        mask: Tensor,
        penalties: Tensor,
        values: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return each token's advantage, and the critic's target."""
        if function := self.own_advantages:
            return own_advantages(function, rewards + penalties.sum(1), groups, mask), None
        return token_advantages(self.objective, rewards, groups, mask, penalties, values)

    def state(self) -> dict[str, Any]:
        state = {"kl_coef": self.objective.kl_coef} | self.scales.state()
        return state | (self.teacher.state() if self.teacher else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.objective = replace(self.objective, kl_coef=state["kl_coef"])
        self.scales.restore(state)
        if self.teacher:
            self.teacher.restore(state)

    def _minibatches(self, trajectories: list[Trajectory], step: int) -> Iterator[list[int]]:
        """Yield each minibatch's indices.

        Groups are shuffled but stay together, so that their prompt is computed once.
        """
        settings = self.settings
        keeps_truncated = not settings.updates.mask_truncated
        kept = [i for i, x in enumerate(trajectories) if x.finish == "eos" or keeps_truncated]
        generator = np.random.default_rng((settings.policy.seed, seeds.MINIBATCHES, step))
        for _ in range(settings.updates.update_epochs if kept else 0):
            places = generator.permutation(max(trajectory.group for trajectory in trajectories) + 1)
            order = sorted(kept, key=lambda index: places[trajectories[index].group])
            for part in np.array_split(order, min(settings.updates.minibatches, len(order))):
                yield sorted(part.tolist())
