"""Sample and score each step's groups, for every online method."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from afterword._support import seeds
from afterword.data.order import Order
from afterword.errors import UsageError
from afterword.methods.common.lag import Lookahead, Start, lag_metrics
from afterword.methods.common.setup import RolloutSetup
from afterword.objectives import overlong_penalty
from afterword.rollouts.evaluation import rows_per_round
from afterword.rollouts.failure_scores import score_crashes
from afterword.rollouts.summary import by_group, group_metrics, is_tied, summarise
from afterword.sampling.interface import Recorder
from afterword.settings.online import RolloutSettings
from afterword.training.method import Source, StepBatch
from afterword.trajectory import Trajectory


class OnlineSource(Source):
    """A source that samples a task's groups, up to `max_lag` steps ahead, and resamples ties."""

    def __init__(
        self,
        settings: RolloutSettings,
        setup: RolloutSetup,
        resample_tied: int = 0,
        recorder: Callable[[], Recorder] | None = None,
    ) -> None:
        if settings.groups.overlong_buffer > settings.sampling.max_new_tokens:
            raise UsageError("overlong_buffer cannot be more than max_new_tokens.")
        self.settings, self.resample_tied, self.recorder = settings, resample_tied, recorder
        self.task, self.digests, self.steps = setup.tasks["data"], setup.digests, setup.steps
        self.order = Order(len(self.task.prompts), settings.policy.seed, settings.run.shuffle)
        self.position = 0
        # The positions of the coming steps' prompts. A resume samples them again.
        self.ahead: deque[int] = deque()
        self.lookahead = Lookahead(self.task)
        self.description = (
            f"{self.steps} steps of {settings.run.prompts_per_step} prompts x "
            f"{settings.groups.group_size} samples: "
            f"{self.task.epochs:.2g} passes over {self.order.size:,} prompts."
        )
        self._describe_to_plan(setup)

    def batch(self, step: int) -> StepBatch:
        wanted = self.settings.run.prompts_per_step
        if self.recorder:
            self.task.sampling = replace(self.task.sampling, recorder=self.recorder())
        groups = self._first_round(step)
        for _ in range(self.resample_tied):
            missing = wanted - sum(not is_tied(group) for group in groups)
            if missing:
                groups += self.groups(step, self._take(missing), missing, len(groups))
        fresh = [x for group in groups for x in group]
        metrics = summarise(fresh) | group_metrics(groups)
        if self.resample_tied:
            metrics["groups/resampled"] = len(groups) - wanted
            groups = sorted(groups, key=is_tied)[:wanted]
        trained = [x for group in groups for x in group]
        if self.settings.groups.max_lag:
            metrics |= lag_metrics(trained, step)
        return StepBatch(trained, fresh, metrics)

    def groups(
        self, step: int, position: int, count: int, first: int = 0
    ) -> list[list[Trajectory]]:
        """Sample `count` groups from `position` in the data, numbered in the step from `first`."""
        prompts, seed = self._start(step, position, count)
        sampled = self.task.sample(prompts, seed, first)
        return self._grouped(self.task.score(sampled))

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
        positions = list(self.ahead)
        self.ahead.popleft()
        if not settings.groups.max_lag:
            return self.groups(step, positions[0], wanted)
        unstarted = range(len(self.lookahead), count)
        starts = [self._start(step + n, positions[n], wanted) for n in unstarted]
        return self._grouped(self.lookahead.next_step(starts))

    def _start(self, step: int, position: int, count: int) -> Start:
        prompts = [self.task.prompts[index] for index in self.order.take(position, count)]
        return prompts, (self.order.seed, seeds.TRAINING, step)

    def _grouped(self, trajectories: list[Trajectory]) -> list[list[Trajectory]]:
        """Add any overlong penalty, score crashed episodes, and split a batch into its groups."""
        buffer = self.settings.groups.overlong_buffer
        if buffer:
            lengths = torch.tensor(list(map(_longest_turn, trajectories)), dtype=torch.float64)
            penalties = overlong_penalty(lengths, self.task.sampling.max_new_tokens, buffer)
            for trajectory, penalty in zip(trajectories, penalties.tolist(), strict=True):
                trajectory.reward_parts["overlong"] = penalty
                if trajectory.reward is not None:
                    trajectory.reward += penalty
        groups = by_group(trajectories)
        score_crashes(groups)  # after the penalty, so that crashing is no way around it
        return groups

    def _take(self, count: int) -> int:
        """Reserve the next `count` prompts, and return their position in the data's order."""
        self.position += count
        return self.position - count

    def _describe_to_plan(self, setup: RolloutSetup) -> None:
        """Say what is sampled, and which reward models score it."""
        self.workload = setup.workload(self.task, self.settings.run.prompts_per_step)
        held_out = setup.tasks.get("eval_data")
        if held_out:
            rows = min(rows_per_round(held_out), len(held_out.prompts))
            self.held_out_workload = setup.workload(held_out, rows)
        scorers = [x for task in setup.tasks.values() for x in (task.scorer, task.checker) if x]
        self.models = [model for scorer in scorers for model in scorer.models]


def _longest_turn(trajectory: Trajectory) -> int:
    """Return the longest turn's length: max_new_tokens limits each turn, and not their sum."""
    return max((x.stop - x.start for x in trajectory.turns), default=len(trajectory.action_ids))
