"""Load the policy and the tasks of an online method, before its first step."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from afterword.chat.codec import Ids
from afterword.chat.thinking import Thinking
from afterword.data.kinds import advice, has_pairs
from afterword.data.table import read_data
from afterword.model.pictures import allow_pictures
from afterword.rewards.shared import SharedByRewards
from afterword.rewards.workers import close_with_workers
from afterword.rollouts.evaluation import evaluation_metrics, rows_per_round, sample_all
from afterword.rollouts.prompts import EncodedPrompt, encode_task
from afterword.rollouts.scored_table import ScoredTable, scored_table
from afterword.rollouts.summary import Metrics
from afterword.rollouts.task import Task, way_of
from afterword.rollouts.task_metrics import combined
from afterword.sampling.interface import Sampler, SamplingParams
from afterword.sampling.remote.sampler import ServerSampler
from afterword.settings.online import OnlineSettings, RolloutSettings
from afterword.settings.tasks import TaskSpec
from afterword.training.method import Context, Workload
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

Evaluation = Callable[[], tuple[Metrics, list[Trajectory]]]


class _Loaded(NamedTuple):
    """One task's `data` or `eval_data`."""

    spec: TaskSpec[RolloutSettings]
    role: str
    scored: ScoredTable


class RolloutSetup:
    """The policy, the tasks that it trains on, and the tasks of their held-out rows."""

    def __init__(
        self, settings: RolloutSettings, context: Context, needs_reward: bool = True
    ) -> None:
        self.settings, self._context = settings, context
        self._specs = {spec.name: spec for spec in settings.by_task()}
        loaded = self._load_tables(needs_reward)
        self.digests = {x.spec.table_name(x.role): x.scored.table.digest() for x in loaded}
        self.policy = context.load_policy()
        self._allow_pictures(loaded)
        self.thinking = Thinking(
            self.policy.codec.tokenizer,
            settings.thinking.think_tags,
            settings.thinking.think_unclosed,
        )
        prompts = [self._encode(x) for x in loaded]
        servers = self._servers([x.ids for part in prompts for x in part])
        samplers = {x: servers or context.engine.new_sampler() for x in ("data", "eval_data")}
        self.training: list[Task] = []
        self.held_out: list[Task] = []
        for each, encoded in zip(loaded, prompts, strict=True):
            tasks = self.training if each.role == "data" else self.held_out
            tasks.append(self._task(each, encoded, samplers[each.role]))
        self.steps = self._count_steps()

    @property
    def is_mixed(self) -> bool:
        """Whether batches hold several tasks."""
        return len(self.training) > 1

    def evaluation(
        self, measure: Callable[[list[Trajectory]], Metrics] = evaluation_metrics
    ) -> Evaluation | None:
        """Return a function that scores the held-out prompts, or None if there are none.

        `measure` gives the metrics of one task's samples.
        """

        def evaluate() -> tuple[Metrics, list[Trajectory]]:
            evaluations: dict[str, Metrics] = {}
            trajectories: list[Trajectory] = []
            first_group = 0
            for task in self.held_out:
                own = [x for part in sample_all(task, self.settings.policy.seed) for x in part]
                for trajectory in own:
                    trajectory.group += first_group
                first_group += len(task.prompts)
                evaluations[task.name] = measure(own)
                trajectories += own
            return combined(evaluations, {x.name: x.weight for x in self.held_out}), trajectories

        return evaluate if self.held_out else None

    def workloads(self) -> tuple[Workload, Workload | None]:
        """Describe, for the plan, a step's sampling and the largest round of an evaluation."""
        rounds = [
            self._workload([task], min(rows_per_round(task), len(task.prompts)))
            for task in self.held_out
        ]
        largest = max(rounds, key=lambda x: x.rows * (max(x.lengths) + x.new_tokens), default=None)
        return self._workload(self.training, self.settings.run.prompts_per_step), largest

    def reward_models(self) -> list[nn.Module]:
        scorers = (
            x for task in (*self.training, *self.held_out) for x in (task.scorer, task.checker)
        )
        return [model for scorer in scorers if scorer for model in scorer.models]

    def _load_tables(self, needs_reward: bool) -> list[_Loaded]:
        shared = SharedByRewards(self._context.device, self.settings.rewards.reward_workers)
        loaded = []
        for spec in self._specs.values():
            own = spec.settings
            for role, source in {"data": own.inputs.data, "eval_data": own.run.eval_data}.items():
                if source is None:
                    continue
                with spec.named_in_errors():
                    rows = read_data(source, spec.table_name(role), own.inputs)
                    if has_pairs(rows):
                        message = "%s Of them, %s learns from the prompts alone."
                        log.warning(message, advice(rows), own.run.algorithm)
                    scored = scored_table(rows, own, shared, role == "eval_data", needs_reward)
                loaded.append(_Loaded(spec, role, scored))
        shared.check_workers_are_used()
        return loaded

    def _allow_pictures(self, loaded: list[_Loaded]) -> None:
        """Prepare for the rows' pictures, and for any that episodes may bring."""
        named = self.settings.flat() if isinstance(self.settings, OnlineSettings) else {}
        for name in ("server", "teacher"):
            if named.get(name):
                self.policy.refuse_pictures(f"a {name} is given only ids. Leave out --{name}")
        are_certain = any(x.scored.table.has_pictures for x in loaded)
        if are_certain or any(x.spec.settings.episodes.has_turns for x in loaded):
            allow_pictures(self.policy, are_certain)

    def _encode(self, loaded: _Loaded) -> list[EncodedPrompt]:
        with loaded.spec.named_in_errors():
            return encode_task(loaded.scored.table, self.policy.codec, loaded.spec.settings)

    def _task(self, loaded: _Loaded, prompts: list[EncodedPrompt], sampler: Sampler) -> Task:
        spec, scored, groups = loaded.spec, loaded.scored, self.settings.groups
        sampling, size = SamplingParams.of(spec.settings.sampling), groups.group_size
        if loaded.role == "eval_data":
            size = groups.eval_samples
            if groups.eval_temperature is not None:
                sampling = replace(sampling, temperature=groups.eval_temperature)
        with spec.named_in_errors():
            way = way_of(spec.settings, scored.table, self.policy.codec)
        return Task(
            scored.table,
            prompts,
            way,
            sampler,
            sampling,
            size,
            self.thinking,
            scored.scorer,
            processes=self._context.processes,
            stopwatch=self._context.stopwatch,
            checker=scored.checker,
            name=spec.name,
            weight=spec.weight,
        )

    def _count_steps(self) -> int:
        """Find the run's length, and tell each task of it and of its own passes."""
        run, epochs = self.settings.run, {}
        rows = sum(len(task.prompts) for task in self.training)
        steps = run.count_steps(rows, run.prompts_per_step) if rows else run.steps
        for task in self.training:
            share = task.weight / sum(x.weight for x in self.training)
            epochs[task.name] = steps * run.prompts_per_step * share / len(task.prompts)
        for task in (*self.training, *self.held_out):
            task.steps, task.epochs = steps, epochs.get(task.name, 0.0)
        return steps

    def _servers(self, prompts: list[Ids]) -> ServerSampler | None:
        """Return the sampler that all tasks share, if the settings name servers."""
        settings = self.settings
        if not isinstance(settings, OnlineSettings) or not settings.servers.server:
            return None
        each = (SamplingParams.of(spec.settings.sampling) for spec in self._specs.values())
        sampling = max(each, key=lambda x: x.max_new_tokens)
        folder = Path(settings.run.out, "server")
        sampler = ServerSampler(
            self.policy, settings.servers, folder, self._context.processes, prompts, sampling
        )
        close_with_workers(sampler.close)
        return sampler

    def _workload(self, tasks: list[Task], rows: int) -> Workload:
        """Describe the sampling of so many rows, as if each had the most new tokens of any task."""
        lengths = [len(prompt.ids) for task in tasks for prompt in task.prompts]
        has_turns = any(task.way.has_turns for task in tasks)
        rounds = 1 + self.settings.groups.max_lag * has_turns
        rounds = 0 if tasks[0].sampler.is_remote else rounds
        new = max(map(self._new_tokens, tasks))
        return Workload(lengths, rows, tasks[0].group_size, new, rounds=rounds, has_turns=has_turns)

    def _new_tokens(self, task: Task) -> int:
        new, episodes = task.sampling.max_new_tokens, self._specs[task.name].settings.episodes
        if not task.way.has_turns:
            return new
        # What comes between the turns is not known yet.
        limit = self.policy.codec.context_limit(episodes.max_episode_tokens)
        room = limit - max(len(prompt.ids) for prompt in task.prompts)
        return max(new, min(episodes.max_turns * new, room))
