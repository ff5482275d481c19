"""A batch's forward passes, cut to fit memory and shared among the processes."""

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
    """Every process holds the whole batch, and [B, T] tensors for all of it.

    So statistics and denominators are global without any exchange; only the passes are divided.
    """

    def __init__(self, rows: list[Trajectory], policy: Policy, processes: Processes) -> None:
        self.rows, self.policy, self.processes = rows, policy, processes
        self.mask = action_mask(rows).to(policy.device)
        self.dtype = next(policy.parameters()).dtype

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.mask, dtype=self.dtype)

    def table(self, values: Callable[[Trajectory], Sequence[float]]) -> Tensor:
        """[B, T], from one number per action."""
        flat = [value for row in self.rows for value in values(row)]
        return padded(torch.tensor(flat, dtype=self.dtype, device=self.mask.device), self.mask)

    def backward(
        self,
        indices: Sequence[int],
        loss: Callable[[list[int], T], Tensor],
        forward: Callable[[list[Trajectory]], T],
    ) -> None:
        """Add the gradient of each of this process's micro-batches, unless autograd is off."""
        for part in self._parts(indices):
            if part:
                value = loss(part, forward([self.rows[index] for index in part]))
            else:
                value = self.policy(self.rows[:1]).logprobs.sum() * 0
            if torch.is_grad_enabled():
                value.backward()

    @torch.no_grad()
    def measure(
        self,
        policy: Policy,
        indices: Sequence[int],
        *readings: Callable[[Scores, list[Trajectory]], Tensor],
    ) -> list[Tensor]:
        """[B, T] log-probs, then a table for each reading. Rows outside `indices` are 0."""
        readings = (lambda scores, _: scores.logprobs, *readings)
        tables = [self.zeros() for _ in readings]
        with policy.fixed_weights():
            for part in self._parts(indices):
                scores = policy(rows := [self.rows[i] for i in part or [0]])
                for table, read in zip(tables, readings, strict=True) if part else ():
                    table[part] = padded(read(scores, rows), self.mask[part]).to(table.dtype)
        self.processes.sum(tables)
        return tables

    def _parts(self, indices: Sequence[int]) -> list[list[int]]:
        plans = [
            [
                [share[i] for i in part]
                for part in self.policy.micro_batches([self.rows[i] for i in share])
            ]
            for share in self.processes.shares(indices)
        ]
        own = plans[self.processes.rank]
        # Sharded weights are gathered by all processes together, so all make as many passes.
        idle = max(map(len, plans)) - len(own) if self.policy.shards else 0
        return own + [[]] * idle
