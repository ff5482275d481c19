"""A step's groups: which prompts, sampled with which random numbers."""

from dataclasses import dataclass

import torch

from afterword._support import seeds
from afterword.data.order import Order
from afterword.errors import UsageError
from afterword.objectives import overlong_penalty
from afterword.rollouts.collector import Collector
from afterword.rollouts.summary import by_group
from afterword.trajectory import Trajectory


@dataclass
class Batches:
    collector: Collector
    order: Order
    overlong_buffer: int

    def __post_init__(self) -> None:
        if self.overlong_buffer > self.collector.sampling.max_new_tokens:
            raise UsageError("overlong_buffer cannot be more than max_new_tokens.")

    def groups(
        self, step: int, position: int, count: int, first: int = 0
    ) -> list[list[Trajectory]]:
        """`count` groups from `position` in the data, numbered within their step from `first`."""
        prompts = [self.collector.prompts[index] for index in self.order.take(position, count)]
        rows = self.collector.collect(prompts, (self.order.seed, seeds.TRAINING, step), first)
        if self.overlong_buffer:
            lengths = torch.tensor(list(map(_longest_turn, rows)), dtype=torch.float64)
            limit = self.collector.sampling.max_new_tokens
            penalties = overlong_penalty(lengths, limit, self.overlong_buffer).tolist()
            for row, penalty in zip(rows, penalties, strict=True):
                row.reward_parts["overlong"] = penalty
                row.reward = None if row.reward is None else row.reward + penalty
        return by_group(rows)


def _longest_turn(row: Trajectory) -> int:
    """max_new_tokens limits each turn of an episode, and not their sum."""
    return max((turn.stop - turn.start for turn in row.turns), default=len(row.action_ids))
