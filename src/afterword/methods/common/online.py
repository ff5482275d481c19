"""Sample a step's groups and score held-out prompts, for every online method."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from afterword.chat.codec import Ids
from afterword.chat.thinking import Thinking
from afterword.data.kinds import advice, has_pairs
from afterword.data.order import Order
from afterword.data.prompts import PromptTable, with_prompts
from afterword.data.table import read_data
from afterword.methods.common.lag import Lookahead, Start, lag_metrics
from afterword.rewards.scorer import Rewards, Scorer
from afterword.rewards.workers import close_with_workers
from afterword.rollouts.batches import Batches
from afterword.rollouts.collector import Collector, episodes_of
from afterword.rollouts.evaluation import SAMPLES_PER_ROUND, evaluation_metrics, sample_all
from afterword.rollouts.prompts import encode_task
from afterword.rollouts.summary import Metrics, group_metrics, is_tied, summarise
from afterword.sampling.interface import Recorder, SamplingParams
from afterword.sampling.remote.sampler import ServerSampler
from afterword.settings.online import OnlineSettings, RolloutSettings
from afterword.training.method import Context, Source, StepBatch, Workload
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

Evaluation = Callable[[], tuple[Metrics, list[Trajectory]]]


class RolloutSetup:
    """The policy, and a collector for each of `data` and `eval_data` that is given."""

    def __init__(
        self, settings: RolloutSettings, context: Context, needs_reward: bool = True
    ) -> None:
        self.settings, self.steps = settings, settings.run.steps
        sources = {"data": settings.inputs.data, "eval_data": settings.run.eval_data}
        tables = {role: self._read(x, role) for role, x in sources.items() if x is not None}
        needs_reward = needs_reward and not settings.episodes.pays
        rewards = Rewards(settings.rewards, context.device, needs_reward)
        scorers = {role: rewards.scorer(table) for role, table in tables.items()}
        self.digests = {role: table.digest() for role, table in tables.items()}
        self.policy = context.load_policy()
        codec = self.policy.codec
        self.thinking = Thinking(
            codec.tokenizer, settings.thinking.think_tags, settings.thinking.think_unclosed
        )
        sampling = SamplingParams.of(settings.sampling)
        prompts = {role: encode_task(table, codec, settings) for role, table in tables.items()}
        epochs = 0.0
        if "data" in prompts:
            self.steps = settings.run.count_steps(
                len(prompts["data"]), settings.run.prompts_per_step
            )
            epochs = self.steps * settings.run.prompts_per_step / len(prompts["data"])
        servers = self._servers([x.ids for part in prompts.values() for x in part], context)
        self.collectors = {
            role: Collector(
                table,
                prompts[role],
                servers or context.engine.new_sampler(),
                sampling,
                settings.groups.group_size,
                self.thinking,
                scorers[role],
                self.steps,
                context.processes,
                context.stopwatch,
                episodes_of(settings, table, codec),
                epochs,
            )
            for role, table in tables.items()
        }

    def _read(self, source: object, role: str) -> PromptTable:
        settings = self.settings
        table = read_data(source, role, settings.inputs)
        if has_pairs(table):
            algorithm = settings.run.algorithm
            log.warning("%s Of them, %s learns from the prompts alone.", advice(table), algorithm)
        return with_prompts(table, settings.inputs, settings.episodes.has_agent)

    def _servers(self, prompts: list[Ids], context: Context) -> ServerSampler | None:
        """Return the sampler that all collectors share, if the settings name servers."""
        settings = self.settings
        if not isinstance(settings, OnlineSettings) or not settings.servers.server:
            return None
        folder, sampling = Path(settings.run.out, "server"), SamplingParams.of(settings.sampling)
        sampler = ServerSampler(
            self.policy, settings.servers, folder, context.processes, prompts, sampling
        )
        close_with_workers(sampler.close)
        return sampler

    def batches(self) -> Batches:
        """Return the source of training groups, in the run's order of prompts."""
        settings, collector = self.settings, self.collectors["data"]
        order = Order(len(collector.prompts), settings.policy.seed, settings.run.shuffle)
        return Batches(collector, order, settings.groups.overlong_buffer)

    def describe(self, source: Source) -> None:
        """Tell the plan what is sampled for a source, and which reward models score it."""
        settings, collectors = self.settings, self.collectors
        if "data" in collectors:
            source.workload = self._workload(
                "data", settings.run.prompts_per_step, settings.groups.group_size
            )
        if held_out := collectors.get("eval_data"):
            samples = settings.groups.eval_samples
            rows = max(1, SAMPLES_PER_ROUND // samples) * held_out.processes.size
            rows = min(rows, len(held_out.prompts))
            source.held_out_workload = self._workload("eval_data", rows, samples)
        source.models = reward_models(x.scorer for x in collectors.values())

    def _workload(self, role: str, rows: int, group_size: int) -> Workload:
        settings, collector = self.settings, self.collectors[role]
        lengths, new = (
            [len(prompt.ids) for prompt in collector.prompts],
            settings.sampling.max_new_tokens,
        )
        rounds = 1
        if collector.episodes:  # what comes between the turns is not known yet
            limit = self.policy.codec.context_limit(settings.episodes.max_episode_tokens)
            new = max(new, min(settings.episodes.max_turns * new, limit - max(lengths)))
            rounds += settings.groups.max_lag
        rounds = 0 if collector.sampler.is_remote else rounds
        return Workload(lengths, rows, group_size, new, rounds=rounds)

    def evaluation(self) -> Evaluation | None:
        """Return a function that scores the held-out prompts, or None if there are none."""
        settings, collector = self.settings, self.collectors.get("eval_data")
        if collector is None:
            return None
        collector.group_size = settings.groups.eval_samples
        if settings.groups.eval_temperature is not None:
            collector.sampling = replace(
                collector.sampling, temperature=settings.groups.eval_temperature
            )

        def evaluate() -> tuple[Metrics, list[Trajectory]]:
            trajectories = [x for part in sample_all(collector, settings.policy.seed) for x in part]
            return evaluation_metrics(trajectories), trajectories

        return evaluate


def reward_models(scorers: Iterable[Scorer | None]) -> list[nn.Module]:
    """Find the models that these scorers' rewards hold."""
    held = (getattr(x.score, "model", None) for each in scorers if each for x in each.rewards)
    return [model for model in held if isinstance(model, nn.Module)]


class OnlineSource(Source):
    """A source that samples from the policy, up to `max_lag` steps ahead, and resamples ties."""

    def __init__(
        self,
        settings: OnlineSettings,
        setup: RolloutSetup,
        resample_tied: int = 0,
        recorder: Callable[[], Recorder] | None = None,
    ) -> None:
        self.settings, self.resample_tied, self.recorder = settings, resample_tied, recorder
        self.batches, self.digests, self.position = setup.batches(), setup.digests, 0
        self.steps = setup.steps
        setup.describe(self)
        # The positions of the coming steps' prompts. A resume samples them again.
        self.ahead: deque[int] = deque()
        self.lookahead = Lookahead(self.batches)
        self.description = (
            f"{self.steps} steps of {settings.run.prompts_per_step} prompts x "
            f"{settings.groups.group_size} samples: "
            f"{self.batches.collector.epochs:.2g} passes over {self.batches.order.size:,} prompts."
        )

    def batch(self, step: int) -> StepBatch:
        wanted, collector = self.settings.run.prompts_per_step, self.batches.collector
        if self.recorder:
            collector.sampling = replace(collector.sampling, recorder=self.recorder())
        groups = self._first_round(step)
        for _ in range(self.resample_tied):
            if missing := wanted - sum(not is_tied(group) for group in groups):
                groups += self.batches.groups(step, self._take(missing), missing, len(groups))
        fresh = [x for group in groups for x in group]
        metrics = summarise(fresh) | group_metrics(groups)
        if self.resample_tied:
            metrics["groups/resampled"] = len(groups) - wanted
            groups = sorted(groups, key=is_tied)[:wanted]
        trained = [x for group in groups for x in group]
        if self.settings.groups.max_lag:
            metrics |= lag_metrics(trained, step)
        return StepBatch(trained, fresh, metrics)

    def state(self) -> dict[str, Any]:
        return {"position": self.position} | ({"ahead": list(self.ahead)} if self.ahead else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.position, self.ahead = state["position"], deque(state.get("ahead", ()))

    def close(self) -> None:
        self.lookahead.close()

    def _first_round(self, step: int) -> list[list[Trajectory]]:
        """Return the step's groups, having started those of the next `max_lag` steps."""
        settings, wanted = self.settings, self.settings.run.prompts_per_step
        count = min(settings.groups.max_lag, self.steps - step) + 1
        while len(self.ahead) < count:
            self.ahead.append(self._take(wanted))
        starts = [Start(step + n, self.ahead[n], wanted) for n in range(len(self.lookahead), count)]
        self.ahead.popleft()
        if settings.groups.max_lag:
            return self.lookahead.next_groups(starts)
        return self.batches.groups(*starts[0])

    def _take(self, count: int) -> int:
        """Reserve the next `count` prompts, and return their position in the data's order."""
        self.position += count
        return self.position - count
