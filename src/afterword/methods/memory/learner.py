"""Memory RL's learner: supervised or PPO by stage, on a policy that writes its memory anew."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword import objectives as ops
from afterword.methods.memory.curriculum import Curriculum
from afterword.methods.memory.policy import MemoryPolicy
from afterword.methods.memory.replay import Replay, writes_read
from afterword.methods.memory.retention import Retention
from afterword.methods.offline.learners import Supervised
from afterword.methods.policy_gradient.learner import PolicyGradient
from afterword.model.paths import Scores
from afterword.rollouts.summary import Metrics, mean
from afterword.training.method import Learner
from afterword.trajectory import Trajectory, padded

_CRITIC_WIDTH = 128


class TurnCritic(nn.Module):
    """A value head on the end of a turn's query and the memory. No gradient reaches either."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.inner, self.last = nn.Linear(inputs, _CRITIC_WIDTH), nn.Linear(_CRITIC_WIDTH, 1)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, scores: Scores, answers: Sequence[Any]) -> Tensor:
        """Return each turn's value, repeated for each of its tokens."""
        assert scores.hidden is not None
        lengths = torch.tensor([len(x.action_ids) for x in answers], device=scores.hidden.device)
        query = scores.hidden.detach()[lengths.cumsum(0) - lengths].to(self.last.weight)
        pooled = torch.stack([answer.pooled for answer in answers]).to(query)
        seen = torch.cat([F.layer_norm(query, query.shape[1:]), pooled], 1)
        return self.last(F.gelu(self.inner(seen)))[:, 0].repeat_interleave(lengths)


class TurnPPO(PolicyGradient):
    """PPO whose GAE steps over turns. A trajectory is a turn, and a group is an episode."""

    def advantages(
        self, rewards: Tensor, groups: Tensor, mask: Tensor, penalties: Tensor, values: Any
    ) -> tuple[Tensor, Tensor | None]:
        lengths = groups.unique_consecutive(return_counts=True)[1]
        turns = torch.arange(int(lengths.max())) < lengths[:, None]
        by_turn = padded(rewards + penalties.sum(1), turns), padded(values[:, 0], turns), turns
        advantages, returns = ops.gae(*by_turn, gamma=self.objective.gamma, lam=self.objective.lam)
        if self.objective.normalize_advantages:
            advantages = ops.whiten(advantages, turns)
        return tuple(ops.broadcast_to_tokens(x[turns], mask) for x in (advantages, returns))  # type: ignore[return-value]


class MemoryLearner(Learner):
    """A learner that hands each batch to supervised training or to PPO, as its stage says."""

    def __init__(
        self,
        memory_policy: MemoryPolicy,
        curriculum: Curriculum,
        ppo: TurnPPO,
        retention: Retention | None,
    ) -> None:
        self.memory_policy, self.curriculum, self.ppo = memory_policy, curriculum, ppo
        self.retention = retention
        policy, memory = memory_policy.policy, memory_policy.memory
        self.supervised, self.reference = Supervised(ppo.engine), ppo.reference
        ppo.critic = TurnCritic(policy.width + memory.shape.banks * memory.shape.width)
        parts = {"reader": memory.reader, "writer": memory.writer, "critic": ppo.critic}
        self.heads = nn.ModuleDict(parts)
        self.trainable = [name for name, p in policy.named_parameters() if p.requires_grad]
        self.replay = Replay(memory_policy)
        # After the reference was copied: that has no memory.
        policy.layer_hook = self.replay.reading

    def parts(self, lr: float) -> dict[str, tuple[nn.Module, float]]:
        return {f"heads.{name}": (part, lr) for name, part in self.heads.named_children()}

    def lrs(self) -> dict[str, float]:
        lrs = self.curriculum.stage.lrs
        return {"policy" if name == "model" else f"heads.{name}": lrs[name] for name in lrs}

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        policy, stage = self.memory_policy.policy, self.curriculum.stage
        if policy.shards or "model" in stage.lrs:
            # Now, while the weights are those that sampled, and all processes are in step.
            read = writes_read(trajectories)
            with policy.fixed_weights(sampling=True):
                self.memory_policy.encode(ids for x in read for ids in x.writes[: read[x]])
        replies = self.retention.replies(trajectories, step) if self.retention else []
        kls: list[float] = []

        def through_writes() -> None:
            with policy.fixed_weights():
                if self.retention:
                    kls.append(self.retention.backward(replies))
                self.replay.backward()
            self.replay.forget()

        self.ppo.engine.hooks.last_backward = through_writes
        # A frozen model needs no gradient of its own; FSDP, though, must not see that change.
        self._set_model_trains("model" in stage.lrs or bool(policy.shards))
        learner = self.ppo if stage.settings.method == "rl" else self.supervised
        metrics = learner.learn(trajectories, step)
        self._set_model_trains(True)
        return metrics | ({"retain/kl": mean(kls)} if self.retention else {})

    def state(self) -> dict[str, Any]:
        return self.ppo.state() | (self.retention.state() if self.retention else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.ppo.restore(state)
        if self.retention:
            self.retention.restore(state)

    def export(self, folder: Path) -> None:
        self.memory_policy.memory.save(folder)

    def _set_model_trains(self, trains: bool) -> None:
        for name in self.trainable:
            self.memory_policy.policy.get_parameter(name).requires_grad_(trains)
