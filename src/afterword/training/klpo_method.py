"""KLPO: from settings to a source, which samples or reads a store, and a learner."""

import hashlib
from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from afterword.data.order import Order
from afterword.errors import UsageError
from afterword.replay.recording import Estimator
from afterword.replay.store import Store
from afterword.rollouts.summary import summarise
from afterword.settings.klpo import KLPOSettings
from afterword.training import klpo_records
from afterword.training.anchor import check_thinking_has_kl
from afterword.training.klpo_learner import KLPO
from afterword.training.method import Batch, Context, Method, Source
from afterword.training.online import OnlineSource, Prompting
from afterword.trajectory import Trajectory


def build(settings: KLPOSettings, context: Context) -> Method:
    check_thinking_has_kl(settings, settings.kl_coef or 0.0)
    if settings.rollouts is None and settings.data is None:
        raise UsageError("data is missing: give --data, or a store as --rollouts.")

    return (
        _online(settings, context) if settings.rollouts is None else _from_store(settings, context)
    )


def _online(settings: KLPOSettings, context: Context) -> Method:
    prompting = Prompting(settings, context)
    policy, reused = prompting.policy, settings.updates_per_batch > 1
    recording = klpo_records.Recording(
        policy, settings, klpo_records.has_frozen_head(policy), reused
    )
    source = OnlineSource(settings, prompting, recorder=recording.recorder)
    learner = KLPO(
        policy, settings, context, prompting.thinking, recording.estimator, recording.layers
    )
    resolved = {"record": recording.kind, **_resolved(recording.estimator)}
    return Method(policy, source, learner, prompting.evaluation(), resolved)


def _from_store(settings: KLPOSettings, context: Context) -> Method:
    store = Store(settings.rollouts)
    source = StoreSource(store, settings)
    settings.temperature = store.about["temperature"]  # for evaluation
    prompting = Prompting(settings, context)
    policy, first = prompting.policy, source.rollout(0)
    assert first.record is not None
    store.check_shares(policy.codec.identity())
    default = first.record.correction or {"moment": "moment"}.get(
        first.record.kind, "stratified_safe"
    )
    estimator = klpo_records.choose_estimator(
        settings, default, klpo_records.has_frozen_head(policy)
    )
    estimator.check_can_read(first.record, f"The store {store.path}")
    if first.record.kind == "sparse" and (settings.budget or settings.head_size is not None):
        raise UsageError(
            "budget and head_size would be ignored: the store's ids are already drawn."
        )
    layers = {}
    if estimator.correction == "moment":
        layer = klpo_records.output_layer(policy, as_sampled=False)
        layers[layer.fingerprint] = layer
        for head, name in source.heads.items():
            if head != layer.fingerprint:
                raise UsageError(
                    f"The rollout {name!r} has a moment record of another output head. "
                    "Train the model that it was collected from."
                )
    load = partial(store.head, device=context.device)
    learner = KLPO(policy, settings, context, prompting.thinking, estimator, layers, load)
    source.digests |= prompting.digests
    resolved = (
        {"correction": estimator.correction}
        if first.record.kind == "sparse"
        else _resolved(estimator)
    )
    return Method(policy, source, learner, prompting.evaluation(), resolved)


def _resolved(estimator: Estimator) -> dict[str, Any]:
    has_budget = estimator.correction in klpo_records.BUDGETED
    return {"correction": estimator.correction} | (
        {"budget": estimator.budget} if has_budget else {}
    )


class StoreSource(Source):
    """Streams a store: shards in a new order on each pass, and only two in memory at a time."""

    def __init__(self, store: Store, settings: KLPOSettings) -> None:
        self.shards, self.counts, self.heads = store.shards(), [], dict[str, str]()
        digest = hashlib.sha256()
        for shard in self.shards:
            rollouts = store.read(shard)  # damage is refused now, not in the middle of the run
            self.counts.append(len(rollouts))
            for rollout in rollouts:
                digest.update(rollout.digest.encode())
                self.heads.setdefault(rollout.record.head if rollout.record else "", rollout.name)
        self.size, self.total = settings.prompts_per_step * settings.group_size, sum(self.counts)
        if not self.total:
            raise UsageError(f"The store {store.path} has no rollouts.")
        self.size = min(self.size, self.total)
        passes = settings.steps * self.size / self.total
        if passes > settings.max_reuse:
            raise UsageError(
                f"{settings.steps} steps would use each of the {self.total} rollouts {passes:.0f} "
                f"times, and max_reuse is {settings.max_reuse}. Give --steps "
                f"{settings.max_reuse * self.total // self.size} or fewer, or collect more."
            )
        self.order = Order(len(self.shards), settings.seed, settings.shuffle)
        self.digests = {"rollouts": digest.hexdigest()}
        self.description = (
            f"{settings.steps} steps of {self.size} rollouts: {passes:.2g} passes over the "
            f"{self.total:,} in {store.path}."
        )
        self._read, self._pass = lru_cache(2)(store.read), lru_cache(1)(self._plan)

    def batch(self, step: int) -> Batch:
        rows = [self.rollout(place) for place in range((step - 1) * self.size, step * self.size)]
        return Batch(rows, [], summarise(rows) | {"tokens/sampled": None})

    def rollout(self, place: int) -> Trajectory:
        epoch, offset = divmod(place, self.total)
        order, starts = self._pass(epoch)
        index = bisect_right(starts, offset) - 1
        rollout = self._read(self.shards[order[index]])[offset - starts[index]]
        # Groups are numbered within their shard; in a batch they must differ across shards.
        return replace(rollout, group=epoch * self.total + starts[index] + (rollout.group << 40))

    def _plan(self, epoch: int) -> tuple[list[int], list[int]]:
        order = self.order.take(epoch * len(self.shards), len(self.shards))
        return order, [0, *accumulate(self.counts[shard] for shard in order)]
