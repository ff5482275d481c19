"""A batch's forward and backward passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from afterword.distributed.group import ProcessGroup
from afterword.engine.batch import BatchLoss, Output, TrainBatch
from afterword.engine.micro_batches import MicroBatcher
from afterword.engine.partial_gradient import add_gradient
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from afterword.trajectory import Trajectory, padded

Readout = Callable[[Scores, list[Trajectory]], Tensor]  # one number per action, such as its value


@dataclass(frozen=True)
class Passes:
    """The runner of a policy's passes. Every process calls it with the whole batch."""

    policy: Policy
    processes: ProcessGroup

    def backward(self, trajectories: Sequence[Trajectory], loss: BatchLoss[Output]) -> None:
        """Compute the loss of each micro-batch, and add its gradient unless autograd is off."""
        batcher = MicroBatcher(trajectories, self.policy, self.processes, loss.sums, loss.together)

        def one_pass(part: list[int], finished: set[Tensor]) -> None:
            if part:
                value = loss.loss(part, loss.forward(batcher.take(part)))
            else:
                value = self.policy(trajectories[:1]).logprobs.sum() * 0
            if torch.is_grad_enabled():
                add_gradient(value, finished)

        with _running(self.policy):
            batcher.run(range(len(trajectories)) if loss.only is None else loss.only, one_pass)

    @torch.no_grad()
    def measure(
        self,
        batch: TrainBatch,
        readings: Sequence[Readout] = (),
        only: Sequence[int] | None = None,
        policy: Policy | None = None,
        together: int = 1,
    ) -> list[Tensor]:
        """Compute [B, T] log-probs with no gradient, and then a [B, T] table for each reading.

        Trajectories outside `only` get 0. `policy` may be another model, such as a reference.
        """
        policy, readings = policy or self.policy, (lambda scores, _: scores.logprobs, *readings)
        tables = [batch.zeros() for _ in readings]
        batcher = MicroBatcher(batch.trajectories, self.policy, self.processes, tables, together)

        def one_pass(part: list[int], _: set[Tensor]) -> None:
            trajectories = batcher.take(part or [0])
            scores = policy(trajectories)
            for table, read in zip(tables, readings, strict=True) if part else ():
                table[part] = padded(read(scores, trajectories), batch.mask[part]).to(table.dtype)

        with _running(policy):
            batcher.run(range(len(batch.trajectories)) if only is None else only, one_pass)
        return tables


@contextmanager
def _running(policy: Policy) -> Iterator[None]:
    """Let passes share working weights, in the policy's own precision and not a caller's."""
    with torch.autocast(policy.device.type, enabled=False), policy.fixed_weights():
        yield
