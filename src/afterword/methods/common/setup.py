"""Load the policy and the tasks of an online method, before its first step."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from afterword.chat.codec import Ids
from afterword.chat.thinking import Thinking
from afterword.data.kinds import advice, has_pairs
from afterword.data.prompts import PromptTable, with_prompts
from afterword.data.table import read_data
from afterword.rewards.scorer import Rewards
from afterword.rewards.workers import close_with_workers
from afterword.rollouts.evaluation import evaluation_metrics, sample_all
from afterword.rollouts.prompts import encode_task
from afterword.rollouts.summary import Metrics
from afterword.rollouts.task import Task, way_of
from afterword.sampling.interface import SamplingParams
from afterword.sampling.remote.sampler import ServerSampler
from afterword.settings.online import OnlineSettings, RolloutSettings
from afterword.training.method import Context, Workload
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

Evaluation = Callable[[], tuple[Metrics, list[Trajectory]]]


class RolloutSetup:
    """The policy, and a task for each of `data` and `eval_data` that is given."""

    def __init__(
        self, settings: RolloutSettings, context: Context, needs_reward: bool = True
    ) -> None:
        self.settings, self.steps = settings, settings.run.steps
        sources = {"data": settings.inputs.data, "eval_data": settings.run.eval_data}
        tables = {role: self._read(x, role) for role, x in sources.items() if x is not None}
        needs_reward = needs_reward and not settings.episodes.pays
        rewards = Rewards(
            settings.rewards, context.device, needs_reward, settings.episodes.has_factory
        )
        scorers = {role: rewards.scorer(table) for role, table in tables.items()}
        checker = rewards.checker(tables["eval_data"]) if "eval_data" in tables else None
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
        self.tasks = {
            role: Task(
                table,
                prompts[role],
                way_of(settings, table, codec),
                servers or context.engine.new_sampler(),
                sampling,
                settings.groups.group_size,
                self.thinking,
                scorers[role],
                self.steps,
                epochs,
                context.processes,
                context.stopwatch,
            )
            for role, table in tables.items()
        }
        held_out = self.tasks.get("eval_data")
        if held_out:
            held_out.checker = checker
            held_out.group_size = settings.groups.eval_samples
            if settings.groups.eval_temperature is not None:
                held_out.sampling = replace(sampling, temperature=settings.groups.eval_temperature)

    def _read(self, source: object, role: str) -> PromptTable:
        settings = self.settings
        table = read_data(source, role, settings.inputs)
        if has_pairs(table):
            algorithm = settings.run.algorithm
            log.warning("%s Of them, %s learns from the prompts alone.", advice(table), algorithm)
        return with_prompts(table, settings.inputs, settings.episodes.writes_prompts)

    def _servers(self, prompts: list[Ids], context: Context) -> ServerSampler | None:
        """Return the sampler that all tasks share, if the settings name servers."""
        settings = self.settings
        if not isinstance(settings, OnlineSettings) or not settings.servers.server:
            return None
        folder, sampling = Path(settings.run.out, "server"), SamplingParams.of(settings.sampling)
        sampler = ServerSampler(
            self.policy, settings.servers, folder, context.processes, prompts, sampling
        )
        close_with_workers(sampler.close)
        return sampler

    def workload(self, task: Task, rows: int) -> Workload:
        """Describe, for the plan, the sampling of so many of a task's rows."""
        settings, lengths = self.settings, [len(prompt.ids) for prompt in task.prompts]
        new, rounds = settings.sampling.max_new_tokens, 1
        if task.way.has_turns:  # what comes between the turns is not known yet
            limit = self.policy.codec.context_limit(settings.episodes.max_episode_tokens)
            new = max(new, min(settings.episodes.max_turns * new, limit - max(lengths)))
            rounds += settings.groups.max_lag
        rounds = 0 if task.sampler.is_remote else rounds
        return Workload(lengths, rows, task.group_size, new, rounds=rounds)

    def evaluation(self) -> Evaluation | None:
        """Return a function that scores the held-out prompts, or None if there are none."""
        task = self.tasks.get("eval_data")
        if task is None:
            return None

        def evaluate() -> tuple[Metrics, list[Trajectory]]:
            trajectories = [x for part in sample_all(task, self.settings.policy.seed) for x in part]
            return evaluation_metrics(trajectories), trajectories

        return evaluate
