"""A rollout store as a source of batches."""

import hashlib
from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from afterword.chat.pictures.picture import rows_have_pictures
from afterword.data.order import Order
from afterword.errors import UsageError
from afterword.methods.klpo.settings import KLPOSettings
from afterword.methods.klpo.store import Store
from afterword.rollouts.summary import summarise
from afterword.rollouts.task_metrics import step_metrics
from afterword.training.method import Source, StepBatch, Workload
from afterword.trajectory import Trajectory


class StoreSource(Source):
    """A source that reads a store's shards in a new order each pass, with two in memory at most."""

    def __init__(self, store: Store, settings: KLPOSettings) -> None:
        self.shards, self.counts, self.heads = store.shards(), [], dict[str, str]()
        self.tasks: dict[str, None] = {}  # their names, in the order in which they come
        self.has_pictures = False
        digest, lengths = hashlib.sha256(), []
        for shard in self.shards:
            rollouts = store.read(shard)  # damage is refused now, not in the middle of the run
            self.counts.append(len(rollouts))
            for rollout in rollouts:
                lengths.append(sum(len(x.prompt_ids + x.response_ids) for x in rollout.rows))
                self.has_pictures |= rows_have_pictures(rollout.rows)
                self.tasks[rollout.task] = None
                digest.update(rollout.digest.encode())
                self.heads.setdefault(rollout.record.head if rollout.record else "", rollout.name)
        self.total = sum(self.counts)
        if not self.total:
            raise UsageError(f"The store {store.path} has no rollouts.")
        self.size = min(settings.run.prompts_per_step * settings.groups.group_size, self.total)
        self.steps = settings.run.count_steps(self.total, self.size)
        self.workload = Workload(lengths, self.size)
        passes = self.steps * self.size / self.total
        if passes > settings.klpo.max_reuse:
            raise UsageError(
                f"{self.steps} steps would use each of the {self.total} rollouts {passes:.0f} "
                f"times, and max_reuse is {settings.klpo.max_reuse}. Give --steps "
                f"{settings.klpo.max_reuse * self.total // self.size} or fewer, or collect more."
            )
        self.order = Order(len(self.shards), settings.policy.seed, settings.run.shuffle)
        self.digests = {"rollouts": digest.hexdigest()}
        self.description = (
            f"{self.steps} steps of {self.size} rollouts: {passes:.2g} passes over the "
            f"{self.total:,} in {store.path}."
        )
        self._read, self._pass = lru_cache(2)(store.read), lru_cache(1)(self._plan)

    def batch(self, step: int) -> StepBatch:
        rollouts = [self.rollout(i) for i in range((step - 1) * self.size, step * self.size)]
        metrics = summarise(rollouts) | {"tokens/sampled": None}
        if len(self.tasks) > 1:
            metrics |= step_metrics(list(filter(None, self.tasks)), rollouts, rollouts)
        return StepBatch(rollouts, [], metrics)

    def rollout(self, place: int) -> Trajectory:
        """Return the rollout at this place in the run's order, counted over all passes."""
        epoch, offset = divmod(place, self.total)
        order, starts = self._pass(epoch)
        index = bisect_right(starts, offset) - 1
        rollout = self._read(self.shards[order[index]])[offset - starts[index]]
        # Groups are numbered within their shard; in a batch they must differ across shards.
        return replace(rollout, group=epoch * self.total + starts[index] + (rollout.group << 40))

    def _plan(self, epoch: int) -> tuple[list[int], list[int]]:
        order = self.order.take(epoch * len(self.shards), len(self.shards))
        return order, [0, *accumulate(self.counts[shard] for shard in order)]
