"""A batch of trajectories as padded tables, and a loss that is taken a micro-batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from afterword.model.policy import Policy
from afterword.trajectory import Trajectory, action_mask, padded

Output = TypeVar("Output")


class TrainBatch:
    """Trajectories, with the mask of their actions, from which [B, T] tables are made.

    Every process holds the whole batch and its tables. So statistics and denominators are global
    without any exchange, and only the model's passes are divided.
    """

    def __init__(self, trajectories: Sequence[Trajectory], policy: Policy) -> None:
        self.trajectories = list(trajectories)
        self.mask = action_mask(trajectories).to(policy.device)
        self.dtype = torch.promote_types(next(policy.parameters()).dtype, torch.float32)

    def zeros(self, *shape: int) -> Tensor:
        """Make a tensor of zeros, by default [B, T]."""
        return self.mask.new_zeros(shape or self.mask.shape, dtype=self.dtype)

    def table(self, values: Callable[[Trajectory], Sequence[float]]) -> Tensor:
        """Build a padded [B, T] tensor from one number per action."""
        flat = [value for x in self.trajectories for value in values(x)]
        return padded(torch.tensor(flat, dtype=self.dtype, device=self.mask.device), self.mask)


@dataclass(frozen=True)
class BatchLoss(Generic[Output]):
    """A loss that needs more of the model than log-probs, or that takes trajectories together."""

    forward: Callable[[list[Trajectory]], Output]  # runs the model on one micro-batch
    loss: Callable[[list[int], Output], Tensor]  # of that micro-batch, given its indices
    # What `loss` adds to, such as metrics. A pass that runs out of memory is taken back from
    # these before it is made again, and at the end they are summed over the processes.
    sums: Sequence[Tensor] = ()
    only: Sequence[int] | None = None  # the trajectories that have a loss; by default all
    together: int = 1  # each run of so many indices, such as a pair, stays in one pass
