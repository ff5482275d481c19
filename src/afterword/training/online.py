"""What every online method shares: sampling a step's groups, and scoring held-out prompts."""

from dataclasses import replace

import torch

from afterword import seeds
from afterword.data.order import Order
from afterword.data.prompts import with_prompts
from afterword.data.table import Table, read_table
from afterword.errors import UsageError
from afterword.objectives import overlong_penalty
from afterword.policy.sampler import Sampling
from afterword.rewards.scorer import Rewards
from afterword.rollouts.collector import Collector
from afterword.rollouts.evaluation import evaluation_metrics, sample_all
from afterword.rollouts.prompts import encode_prompts
from afterword.rollouts.summary import Metrics, by_group, is_tied, mean, summarise
from afterword.rollouts.thinking import Thinking
from afterword.settings.train import OnlineSettings
from afterword.training.method import Batch, Context, Source
from afterword.trajectory import Trajectory


class OnlineSource(Source):
    def __init__(self, settings: OnlineSettings, context: Context, resample_tied: int = 0) -> None:
        if settings.overlong_buffer > settings.max_new_tokens:
            raise UsageError("overlong_buffer cannot be more than max_new_tokens.")
        self.settings, self.resample_tied = settings, resample_tied
        tables = _read_tables(settings)
        rewards = Rewards(settings, context.device)
        scorers = {role: rewards.scorer(table) for role, table in tables.items()}
        self.digests = {role: table.digest() for role, table in tables.items()}
        self.policy = context.load_policy()
        codec = self.policy.codec
        self.thinking = Thinking(codec.tokenizer, settings.think_tags, settings.think_unclosed)
        sampling = Sampling(
            settings.max_new_tokens, settings.temperature, stop=tuple(settings.stop)
        )
        self.collector = Collector(
            tables["data"],
            encode_prompts(tables["data"], codec, settings),
            self.policy,
            sampling,
            settings.group_size,
            self.thinking,
            scorers["data"],
            settings.steps,
            context.processes,
            context.stopwatch,
        )
        self.held_out = None
        if table := tables.get("eval_data"):
            if settings.eval_temperature is not None:
                sampling = replace(sampling, temperature=settings.eval_temperature)
            self.held_out = replace(
                self.collector,
                table=table,
                prompts=encode_prompts(table, codec, settings),
                sampling=sampling,
                group_size=settings.eval_samples,
                scorer=scorers["eval_data"],
            )
        prompts = len(self.collector.prompts)
        self.order = Order(prompts, settings.seed, settings.shuffle)
        self.position = 0
        self.description = (
            f"{settings.steps} steps of {settings.prompts_per_step} prompts x {settings.group_size} "
            f"samples: {settings.steps * settings.prompts_per_step / prompts:.2g} passes over "
            f"{prompts} prompts."
        )

    def batch(self, step: int) -> Batch:
        wanted = self.settings.prompts_per_step
        groups = self._collect(step, 0, wanted)
        for _ in range(self.resample_tied):
            if missing := wanted - sum(not is_tied(group) for group in groups):
                groups += self._collect(step, len(groups), missing)
        self.position += len(groups)
        fresh = [row for group in groups for row in group]
        metrics = summarise(fresh)
        metrics["groups/tied"] = (
            mean(map(is_tied, groups)) if self.settings.group_size > 1 else None
        )
        if self.resample_tied:
            metrics["groups/resampled"] = len(groups) - wanted
            groups = sorted(groups, key=is_tied)[:wanted]
        return Batch([row for group in groups for row in group], fresh, metrics)

    def evaluate(self) -> tuple[Metrics, list[Trajectory]]:
        assert self.held_out is not None
        rows = [row for part in sample_all(self.held_out, self.settings.seed) for row in part]
        return evaluation_metrics(rows), rows

    def state(self) -> dict[str, int]:
        return {"position": self.position}

    def restore(self, state: dict[str, int]) -> None:
        self.position = state["position"]

    def _collect(self, step: int, first: int, count: int) -> list[list[Trajectory]]:
        prompts = [self.collector.prompts[i] for i in self.order.take(self.position + first, count)]
        rows = self.collector.collect(prompts, (self.settings.seed, seeds.TRAINING, step), first)
        if buffer := self.settings.overlong_buffer:
            lengths = torch.tensor([len(row.action_ids) for row in rows], dtype=torch.float64)
            penalties = overlong_penalty(lengths, self.settings.max_new_tokens, buffer).tolist()
            for row, penalty in zip(rows, penalties, strict=True):
                row.reward_parts["overlong"] = penalty
                row.reward = None if row.reward is None else row.reward + penalty
        return by_group(rows)


def _read_tables(settings: OnlineSettings) -> dict[str, Table]:
    sources = {"data": settings.data, "eval_data": settings.eval_data}
    return {
        role: with_prompts(read_table(source, settings.header, role), settings)
        for role, source in sources.items()
        if source is not None
    }
