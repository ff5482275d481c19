"""Put the rewards of several tasks on one scale, so that none drowns another."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from afterword.rollouts.task_metrics import by_task
from afterword.trajectory import Trajectory

_DECAY = 0.9  # of earlier rewards' weight, with each batch that has the task
_ROUNDING = 1e-9  # of the mean; rewards that differ by less are equal


class Scale(NamedTuple):
    """What is subtracted from a task's rewards, and what they are then divided by."""

    centre: float = 0.0
    unit: float = 1.0

    def apply(self, reward: float | None) -> float:
        return ((reward or 0.0) - self.centre) / self.unit


class _Moments(NamedTuple):
    weight: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    def updated(self, rewards: Sequence[float]) -> "_Moments":
        earlier = _DECAY * self.weight
        weight = earlier + len(rewards)
        mean = self.mean + math.fsum(x - self.mean for x in rewards) / weight
        squares = earlier * (self.variance + (self.mean - mean) ** 2)
        squares += math.fsum((x - mean) ** 2 for x in rewards)
        return _Moments(weight, mean, squares / weight)


class RewardScales:
    """Each task's running mean and spread of reward. A run of one task keeps its own scale."""

    def __init__(self, is_mixed: bool = False) -> None:
        self._is_mixed = is_mixed
        self._moments: dict[str, _Moments] = {}

    def update(self, trajectories: Sequence[Trajectory]) -> list[Scale]:
        """Take in a batch of scored trajectories, and return the scale of each."""
        if not self._is_mixed:
            return [Scale()] * len(trajectories)
        scales = {}
        for name, own in by_task(trajectories).items():
            rewards = [x.reward or 0.0 for x in own]
            moments = self._moments[name] = self._moments.get(name, _Moments()).updated(rewards)
            # Twice the deviation leaves rewards of 0 and 1 about as they are. The farthest reward
            # keeps a rare success from being magnified.
            unit = max(2 * math.sqrt(moments.variance), *(abs(x - moments.mean) for x in rewards))
            is_constant = unit <= _ROUNDING * abs(moments.mean)
            scales[name] = Scale(moments.mean, max(1.0, abs(moments.mean)) if is_constant else unit)
        return [scales[x.task] for x in trajectories]

    def state(self) -> dict[str, Any]:
        return {"reward_scales": dict(self._moments)} if self._is_mixed else {}

    def restore(self, state: dict[str, Any]) -> None:
        self._moments = {name: _Moments(*x) for name, x in state.get("reward_scales", {}).items()}
