"""Split a batch's passes into micro-batches that fit memory, shared among the processes."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from afterword._support import activity
from afterword.distributed.group import ProcessGroup
from afterword.errors import is_out_of_memory
from afterword.model.packing import distinct_tokens
from afterword.model.policy import Policy
from afterword.trajectory import Trajectory, rows_of

log = logging.getLogger(__name__)

# One pass, from its trajectories' indices and the weights that have their gradient already. With
# no indices, it only keeps this process in step with the others.
Pass = Callable[[list[int], set[Tensor]], None]


@dataclass
class MicroBatcher:
    """A runner of one batch's passes. `sums` and `together` are as in a `BatchLoss`."""

    trajectories: Sequence[Trajectory]
    policy: Policy
    processes: ProcessGroup
    sums: Sequence[Tensor] = ()
    together: int = 1

    def run(self, indices: Sequence[int], one_pass: Pass) -> None:
        """Make this process's passes over these trajectories, and add up the processes' sums."""
        limit = self.policy.max_batch_tokens
        for part in activity.counted(self.own_parts(indices), "passes"):
            for piece in [part] if self.policy.max_batch_tokens == limit else self._split(part):
                self._run_or_halve(piece, one_pass, set())
        self.processes.sum(self.sums)

    def own_parts(self, indices: Sequence[int]) -> list[list[int]]:
        """Return this process's micro-batches."""
        size = self.together
        runs = [indices[start : start + size] for start in range(0, len(indices), size)]
        plans = [self._split([i for run in x for i in run]) for x in self.processes.shares(runs)]
        own = plans[self.processes.rank]
        # Sharded weights are gathered by all processes together, so all make as many passes.
        idle = max(map(len, plans)) - len(own) if self.policy.shards else 0
        return own + [[]] * idle

    def take(self, indices: Sequence[int]) -> list[Trajectory]:
        return [self.trajectories[index] for index in indices]

    def _run_or_halve(self, part: list[int], one_pass: Pass, finished: set[Tensor]) -> None:
        """Make one pass or, if memory runs out, one for each half of it."""
        earlier = [total.clone() for total in self.sums]
        try:
            return one_pass(part, finished)
        except Exception as error:
            # With sharded weights, the other processes are waiting inside this pass.
            if not is_out_of_memory(error) or len(part) <= self.together or self.policy.shards:
                raise
        gc.collect()  # out here, where no traceback holds the pass's tensors
        for total, value in zip(self.sums, earlier, strict=True):
            total.copy_(value)
        self._lower_limit(part)
        middle = len(part) // self.together // 2 * self.together
        for half in (part[:middle], part[middle:]):
            self._run_or_halve(half, one_pass, set(finished))

    def _lower_limit(self, failed: list[int]) -> None:
        policy, tokens = self.policy, distinct_tokens(rows_of(self.take(failed)))
        limit = policy.max_batch_tokens or policy.path.backend.batch_tokens
        policy.max_batch_tokens = max(1, min(tokens, limit) // 2)
        log.warning(
            "A pass ran out of memory, and is split; its gradient stays the same. The run goes on "
            "with max_batch_tokens %d.",
            policy.max_batch_tokens,
        )

    def _split(self, indices: list[int]) -> list[list[int]]:
        """Split indices, in order, into passes that fit the policy's limit."""
        parts = []
        while indices:
            for part in self.policy.micro_batches(self.take(indices)):
                size = max(len(part) // self.together, 1) * self.together
                parts.append(indices[:size])
                indices = indices[size:]
                if size != len(part):  # it would have parted a run, so the rest is split anew
                    break
        return parts
