"""Sample a training step's groups: choose their prompts and their seeds."""

from dataclasses import dataclass

import torch

from afterword._support import seeds
from afterword.data.order import Order
from afterword.errors import UsageError
from afterword.objectives import overlong_penalty
from afterword.rollouts.collector import Collector
from afterword.rollouts.failure_scores import score_crashes
from afterword.rollouts.prompts import Prompt
from afterword.rollouts.summary import by_group
from afterword.trajectory import Trajectory


@dataclass
class Batches:
    """The source of scored training groups, with any overlong penalty added to their rewards."""

    collector: Collector
    order: Order
    overlong_buffer: int

    def __post_init__(self) -> None:
        if self.overlong_buffer > self.collector.sampling.max_new_tokens:
            raise UsageError("overlong_buffer cannot be more than max_new_tokens.")

    def groups(
        self, step: int, position: int, count: int, first: int = 0
    ) -> list[list[Trajectory]]:
        """Sample `count` groups from `position` in the data, numbered in the step from `first`."""
        prompts, seed = self.prompts_and_seed(step, position, count)
        return self.grouped(self.collector.collect(prompts, seed, first))

    def prompts_and_seed(
        self, step: int, position: int, count: int
    ) -> tuple[list[Prompt], tuple[int, ...]]:
        prompts = [self.collector.prompts[index] for index in self.order.take(position, count)]
        return prompts, (self.order.seed, seeds.TRAINING, step)

    def grouped(self, trajectories: list[Trajectory]) -> list[list[Trajectory]]:
        """Add any overlong penalty, score crashed episodes, and split a batch into its groups."""
        if self.overlong_buffer:
            lengths = torch.tensor(list(map(_longest_turn, trajectories)), dtype=torch.float64)
            limit = self.collector.sampling.max_new_tokens
            penalties = overlong_penalty(lengths, limit, self.overlong_buffer).tolist()
            for trajectory, penalty in zip(trajectories, penalties, strict=True):
                trajectory.reward_parts["overlong"] = penalty
                if trajectory.reward is not None:
                    trajectory.reward += penalty
        groups = by_group(trajectories)
        score_crashes(groups)  # after the penalty, so that crashing is no way around it
        return groups


def _longest_turn(trajectory: Trajectory) -> int:
    """Return the longest turn's length: max_new_tokens limits each turn, and not their sum."""
    return max((x.stop - x.start for x in trajectory.turns), default=len(trajectory.action_ids))
