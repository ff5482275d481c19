"""Split a batch's forward passes into micro-batches, shared among the processes."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from afterword._support import activity
from afterword._support.processes import Processes
from afterword.errors import is_out_of_memory
from afterword.model.paths import Scores
from afterword.model.policy import Policy
from afterword.training.partial_gradient import add_gradient
from afterword.trajectory import Trajectory, action_mask, padded, rows_of

log = logging.getLogger(__name__)

T = TypeVar("T")
# One pass, from its trajectories' indices and the weights that have their gradient already.
Pass = Callable[[list[int], set[Tensor]], None]


class MicroBatcher:
    """A runner of one batch's forward and backward passes, in micro-batches that fit memory.

    Every process holds the whole batch, and [B, T] tensors for all of it. So statistics and
    denominators are global without any exchange; only the passes are divided.

    Each run of `together` indices, such as a pair, stays in one pass.
    """

    def __init__(
        self,
        trajectories: list[Trajectory],
        policy: Policy,
        processes: Processes,
        together: int = 1,
    ) -> None:
        self.trajectories, self.policy, self.processes = trajectories, policy, processes
        self.together = together
        self.mask = action_mask(trajectories).to(policy.device)
        self.dtype = torch.promote_types(next(policy.parameters()).dtype, torch.float32)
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
        """Add the gradient of each of this process's micro-batches, unless autograd is off.

        `loss` may see a trajectory twice, if memory runs out, so it adds only to `sums`.
        """

        def one_pass(part: list[int], finished: set[Tensor]) -> None:
            if part:
                value = loss(part, forward(self._take(part)))
            else:
                value = self.policy(self.trajectories[:1]).logprobs.sum() * 0
            if torch.is_grad_enabled():
                add_gradient(value, finished)

        self._run_all(indices, one_pass)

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

        def one_pass(part: list[int], _: set[Tensor]) -> None:
            scores = policy(trajectories := self._take(part or [0]))
            for table, read in zip(tables, readings, strict=True) if part else ():
                table[part] = padded(read(scores, trajectories), self.mask[part]).to(table.dtype)

        with policy.fixed_weights():
            self._run_all(indices, one_pass)
        self.processes.sum(tables)
        return tables

    def _run_all(self, indices: Sequence[int], one_pass: Pass) -> None:
        limit = self.policy.max_batch_tokens
        for part in activity.counted(self._micro_batches(indices), "passes"):
            for piece in [part] if self.policy.max_batch_tokens == limit else self._split(part):
                self._run(piece, one_pass, set())

    def _run(self, part: list[int], one_pass: Pass, finished: set[Tensor]) -> None:
        """Make one pass or, if memory runs out, one for each half of it."""
        earlier = [total.clone() for total in self._sums]
        try:
            return one_pass(part, finished)
        except Exception as error:
            # With sharded weights, the other processes are waiting inside this pass.
            if not is_out_of_memory(error) or len(part) <= self.together or self.policy.shards:
                raise
        gc.collect()  # out here, where no traceback holds the pass's tensors
        for total, value in zip(self._sums, earlier, strict=False):
            total.copy_(value)
        self._lower_limit(part)
        middle = len(part) // self.together // 2 * self.together
        for half in (part[:middle], part[middle:]):
            self._run(half, one_pass, set(finished))

    def _lower_limit(self, failed: list[int]) -> None:
        policy, rows = self.policy, rows_of(self._take(failed))
        tokens = sum(map(len, [*{x.prompt_ids for x in rows}, *(x.response_ids for x in rows)]))
        limit = policy.max_batch_tokens or policy.path.backend.batch_tokens
        policy.max_batch_tokens = max(1, min(tokens, limit) // 2)
        log.warning(
            "A pass ran out of memory, and is split; its gradient stays the same. The run goes on "
            "with max_batch_tokens %d.",
            policy.max_batch_tokens,
        )

    def _micro_batches(self, indices: Sequence[int]) -> list[list[int]]:
        size = self.together
        runs = [indices[start : start + size] for start in range(0, len(indices), size)]
        plans = [self._split([i for run in x for i in run]) for x in self.processes.shares(runs)]
        own = plans[self.processes.rank]
        # Sharded weights are gathered by all processes together, so all make as many passes.
        idle = max(map(len, plans)) - len(own) if self.policy.shards else 0
        return own + [[]] * idle

    def _split(self, indices: list[int]) -> list[list[int]]:
        """Split indices, in order, into passes that fit the policy's limit."""
        parts = []
        while indices:
            for part in self.policy.micro_batches(self._take(indices)):
                size = max(len(part) // self.together, 1) * self.together
                parts.append(indices[:size])
                indices = indices[size:]
                if size != len(part):  # it would have parted a run, so the rest is split anew
                    break
        return parts

    def _take(self, indices: Sequence[int]) -> list[Trajectory]:
        return [self.trajectories[index] for index in indices]
