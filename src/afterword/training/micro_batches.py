"""Split a batch's forward passes into micro-batches, shared among the processes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from afterword._support.processes import Processes
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from afterword.trajectory import Trajectory, action_mask, padded

T = TypeVar("T")


class MicroBatcher:
    """A runner of one batch's forward and backward passes, in micro-batches that fit memory.

    Every process holds the whole batch, and [B, T] tensors for all of it. So statistics and
    denominators are global without any exchange; only the passes are divided.
    """

    def __init__(
        self, trajectories: list[Trajectory], policy: Policy, processes: Processes
    ) -> None:
        self.trajectories, self.policy, self.processes = trajectories, policy, processes
        self.mask = action_mask(trajectories).to(policy.device)
        self.dtype = next(policy.parameters()).dtype
        self._sums: list[Tensor] = []

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.mask, dtype=self.dtype)

    def sums(self, count: int) -> Tensor:
        """Make zeros for a loss to add its metrics to. What a failed pass added is taken back."""
        self._sums.append(self.zeros().new_zeros(count))
        return self._sums[-1]

    def table(self, values: Callable[[Trajectory], Sequence[float]]) -> Tensor:
        """Build a padded [B, T] tensor from one number per action."""
        flat = [value for x in self.trajectories for value in values(x)]
        return padded(torch.tensor(flat, dtype=self.dtype, device=self.mask.device), self.mask)

    def backward(
        self,
        indices: Sequence[int],
        loss: Callable[[list[int], T], Tensor],
        forward: Callable[[list[Trajectory]], T],
    ) -> None:
        """Add the gradient of each of this process's micro-batches, unless autograd is off."""
        for part in self._micro_batches(indices):
            if part:
                value = loss(part, forward([self.trajectories[index] for index in part]))
            else:
                value = self.policy(self.trajectories[:1]).logprobs.sum() * 0
            if torch.is_grad_enabled():
                value.backward()

    @torch.no_grad()
    def measure(
        self,
        policy: Policy,
        indices: Sequence[int],
        *readings: Callable[[Scores, list[Trajectory]], Tensor],
    ) -> list[Tensor]:
        """Compute [B, T] log-probs with no gradient, then a [B, T] table for each reading.

        Trajectories outside `indices` get 0.
        """
        readings = (lambda scores, _: scores.logprobs, *readings)
        tables = [self.zeros() for _ in readings]
        with policy.fixed_weights():
            for part in self._micro_batches(indices):
                scores = policy(trajectories := [self.trajectories[i] for i in part or [0]])
                for table, read in zip(tables, readings, strict=True) if part else ():
                    table[part] = padded(read(scores, trajectories), self.mask[part]).to(
                        table.dtype
                    )
        self.processes.sum(tables)
        return tables

    def _micro_batches(self, indices: Sequence[int]) -> list[list[int]]:
        shares, rank = self.processes.shares(indices), self.processes.rank
        plans = [
            self.policy.micro_batches([self.trajectories[i] for i in share]) for share in shares
        ]
        own = [[shares[rank][i] for i in part] for part in plans[rank]]
        # Sharded weights are gathered by all processes together, so all make as many passes.
        idle = max(map(len, plans)) - len(own) if self.policy.shards else 0
        return own + [[]] * idle
