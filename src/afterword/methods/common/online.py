"""Sample and score each step's groups, for every online method."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from afterword._support import seeds
from afterword.errors import UsageError
from afterword.methods.common.lag import Lookahead, lag_metrics
from afterword.methods.common.setup import RolloutSetup
from afterword.objectives import overlong_penalty
from afterword.rollouts.failure_scores import score_crashes
from afterword.rollouts.mixture import Mixture, Pick
from afterword.rollouts.summary import by_group, group_metrics, is_tied, summarise
from afterword.rollouts.task import Task
from afterword.rollouts.task_metrics import step_metrics
from afterword.rollouts.task_order import TaskOrder
from afterword.sampling.interface import Recorder
from afterword.settings.online import RolloutSettings
from afterword.training.method import Source, StepBatch
from afterword.trajectory import Trajectory

Groups = list[list[Trajectory]]


class OnlineSource(Source):
    """A source that samples the tasks' groups, up to `max_lag` steps ahead, and resamples ties."""

    def __init__(
        self,
        settings: RolloutSettings,
        setup: RolloutSetup,
        resample_tied: int = 0,
        recorder: Callable[[], Recorder] | None = None,
    ) -> None:
        tasks, run = setup.training, settings.run
        if any(settings.groups.overlong_buffer > x.sampling.max_new_tokens for x in tasks):
            raise UsageError("overlong_buffer cannot be more than max_new_tokens.")
        self.settings, self.resample_tied, self.recorder = settings, resample_tied, recorder
        self.mixture, self.digests, self.steps = Mixture(tasks), setup.digests, setup.steps
        self.order = TaskOrder(tasks, run.prompts_per_step, settings.policy.seed, run.shuffle)
        self.lookahead = Lookahead(self.mixture)
        self.description = (
            f"{self.steps} steps of {run.prompts_per_step} prompts x "
            f"{settings.groups.group_size} samples: {'; '.join(map(_passes, tasks))}."
        )
        self.workload, self.held_out_workload = setup.workloads()
        self.models = setup.reward_models()

    def batch(self, step: int) -> StepBatch:
        if self.recorder:
            self.mixture.record_with(self.recorder())
        groups = self._first_round(step)
        wanted = Counter(group[0].task for group in groups)
        names = [task.name for task in self.mixture.tasks]
        for _ in range(self.resample_tied):  # within each task, so that it keeps its share
            missing = wanted - Counter(group[0].task for group in groups if not is_tied(group))
            if missing:
                picks = self.order.more([names.index(name) for name in missing.elements()])
                groups += self.groups(step, picks, len(groups))
        fresh = [x for group in groups for x in group]
        metrics = summarise(fresh) | group_metrics(groups)
        if self.resample_tied:
            metrics["groups/resampled"] = len(groups) - wanted.total()
            groups = _least_tied(groups, wanted)
        trained = [x for group in groups for x in group]
        if self.settings.groups.max_lag:
            metrics |= lag_metrics(trained, step)
        if any(names):
            metrics |= step_metrics(names, fresh, trained)
        return StepBatch(trained, fresh, metrics)

    def groups(self, step: int, picks: Sequence[Pick], first: int = 0) -> Groups:
        """Sample a group for each pick, numbered in the step from `first`."""
        sampled = self.mixture.sample(picks, self._seed(step), first)
        return self._grouped(self.mixture.score(sampled))

    def state(self) -> dict[str, Any]:
        return self.order.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.order.restore(state)

    def close(self) -> None:
        self.lookahead.close()

    def _first_round(self, step: int) -> Groups:
        """Return the step's groups, having started those of the next `max_lag` steps."""
        lag = self.settings.groups.max_lag
        picks = self.order.begin(step, min(lag, self.steps - step) + 1)
        if not lag:
            return self.groups(step, picks[0])
        unstarted = range(len(self.lookahead), len(picks))
        starts = [(picks[n], self._seed(step + n)) for n in unstarted]
        return self._grouped(self.lookahead.next_step(starts))

    def _seed(self, step: int) -> tuple[int, ...]:
        return self.settings.policy.seed, seeds.TRAINING, step

    def _grouped(self, trajectories: list[Trajectory]) -> Groups:
        """Add any overlong penalty, score crashed episodes, and split a batch into its groups."""
        buffer = self.settings.groups.overlong_buffer
        for task in self.mixture.tasks:
            own = task.own(trajectories)
            if buffer:
                _penalise_length(own, task.sampling.max_new_tokens, buffer)
            score_crashes(by_group(own))  # after the penalty, so that crashing is no way around it
        return by_group(trajectories)


def _passes(task: Task) -> str:
    passes = f"{task.epochs:.2g} passes over {len(task.prompts):,} prompts"
    return f"{passes} of {task.name}" if task.name else passes


def _least_tied(groups: Groups, wanted: Counter[str]) -> Groups:
    """Keep so many groups of each task, with those that do not tie first."""
    room, kept = wanted.copy(), []
    for group in sorted(groups, key=is_tied):
        if room[group[0].task]:
            room[group[0].task] -= 1
            kept.append(group)
    return kept


def _penalise_length(trajectories: list[Trajectory], limit: int, buffer: int) -> None:
    lengths = torch.tensor(list(map(_longest_turn, trajectories)), dtype=torch.float64)
    penalties = overlong_penalty(lengths, limit, buffer)
    for trajectory, penalty in zip(trajectories, penalties.tolist(), strict=True):
        trajectory.reward_parts["overlong"] = penalty
        if trajectory.reward is not None:
            trajectory.reward += penalty


def _longest_turn(trajectory: Trajectory) -> int:
    """Return the longest turn's length: max_new_tokens limits each turn, and not their sum."""
    return max((x.stop - x.start for x in trajectory.turns), default=len(trajectory.action_ids))
