"""The policy-gradient learner: a batch of scored trajectories in, each update's losses out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from afterword import objectives as ops
from afterword import seeds
from afterword.objectives import Objective
from afterword.policy.policy import Policy
from afterword.rollouts.summary import Metrics
from afterword.rollouts.thinking import Thinking
from afterword.settings.train import PolicyGradientSettings
from afterword.training.credit import own_advantages, token_advantages
from afterword.training.critic import Critic
from afterword.training.method import Context, Learner, Update
from afterword.training.passes import Passes
from afterword.training.pg_batch import BatchTables
from afterword.trajectory import Trajectory
from afterword.user_code import Signature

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
    def __init__(
        self,
        policy: Policy,
        objective: Objective,
        settings: PolicyGradientSettings,
        thinking: Thinking,
        context: Context,
        own_loss: Callable[..., Tensor] | None = None,
        own_advantages: Callable[..., Tensor] | None = None,
    ) -> None:
        self.policy, self.objective, self.settings = policy, objective, settings
        self.thinking, self.processes = thinking, context.processes
        self.own_loss, self.own_advantages = own_loss, own_advantages
        wants_reference = own_loss is not None and "ref_logprobs" in Signature(own_loss).required
        if objective.kl_coef or wants_reference:
            self.reference = policy.frozen_copy()
        self.critic: nn.Module | None = None
        if objective.advantage == "gae":
            self.heads = self.critic = Critic(policy.width)
            # Adam moves every weight by about lr, and so the value by about lr x width.
            self.head_lr = (
                3e-4 * 768 / policy.width if settings.value_lr is None else settings.value_lr
            )

    def updates(self, rows: list[Trajectory], step: int, metrics: Metrics) -> Iterator[Update]:
        metrics |= dict.fromkeys(_MEASURED.split()) | {"tokens/trained": 0}
        rows = [row for row in rows if row.reward is not None]
        plan = list(self._minibatches(rows, step))
        if not plan:
            return
        batch = BatchTables(self, Passes(rows, self.policy, self.processes), plan)
        for indices in plan:
            yield batch.update(indices)
        metrics |= batch.metrics()
        if self.settings.kl_target:
            metrics["kl/coef"] = coef = self.objective.kl_coef
            coef = ops.adapted_kl_coef(coef, metrics["kl/sequence"], self.settings.kl_target)
            self.objective = replace(self.objective, kl_coef=coef)

    def credit(
        self,
        rewards: Tensor,
        groups: Tensor,
        mask: Tensor,
        penalties: Tensor,
        values: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's advantage, and the critic's target."""
        if function := self.own_advantages:
            return own_advantages(function, rewards + penalties.sum(1), groups, mask), None
        return token_advantages(self.objective, rewards, groups, mask, penalties, values)

    def state(self) -> dict[str, Any]:
        return {"kl_coef": self.objective.kl_coef}

    def restore(self, state: dict[str, Any]) -> None:
        self.objective = replace(self.objective, kl_coef=state["kl_coef"])

    def _minibatches(self, rows: list[Trajectory], step: int) -> Iterator[list[int]]:
        """Groups are shuffled but stay together, so that their prompt is computed once."""
        settings = self.settings
        kept = [
            i for i, row in enumerate(rows) if row.finish == "eos" or not settings.mask_truncated
        ]
        generator = np.random.default_rng((settings.seed, seeds.MINIBATCHES, step))
        for _ in range(settings.update_epochs if kept else 0):
            places = generator.permutation(max(row.group for row in rows) + 1)
            order = sorted(kept, key=lambda index: places[rows[index].group])
            for part in np.array_split(order, min(settings.minibatches, len(order))):
                yield sorted(part.tolist())
