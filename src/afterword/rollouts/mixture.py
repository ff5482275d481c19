"""Play and score one batch that holds groups of one task or of several."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from afterword._support.stopwatch import Stopwatch
from afterword.rollouts.episodes.driver import play
from afterword.rollouts.prompts import EncodedPrompt
from afterword.rollouts.task import Scoring, Task
from afterword.sampling.interface import Recorder, Sampler
from afterword.trajectory import Trajectory


class Pick(NamedTuple):
    """A prompt that gets a group."""

    task: int  # its index in the mixture
    prompt: EncodedPrompt


class Mixture:
    """Tasks that share a sampler. Each process does its part of a batch, and all get the whole."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.sampler, self.processes = tasks[0].sampler, tasks[0].processes
        self.stopwatch = tasks[0].stopwatch

    def sample(
        self, picks: Sequence[Pick], seed: tuple[int, ...], first_group: int = 0
    ) -> list[Trajectory]:
        """Play this process's share of the groups, one group for each pick.

        A sample's random numbers depend on `seed` and on its index, and on nothing else.
        """
        groups = self.processes.shares(list(enumerate(picks, first_group)))[self.processes.rank]
        rollouts, names = [], []
        for group, (index, prompt) in groups:
            task = self.tasks[index]
            for member in range(task.group_size):
                number = group * task.group_size + member
                rollouts.append(task.rollout(prompt, group, (*seed, number)))
                names.append(task.name)
        with self.stopwatch("sample"), self.waiting_for_samples():
            trajectories = play(rollouts, self.sampler)
        for trajectory, rollout, name in zip(trajectories, rollouts, names, strict=True):
            trajectory.group, trajectory.row = rollout.request.group, rollout.row
            trajectory.task = name
        return trajectories

    def score(
        self, trajectories: list[Trajectory], ahead: Sequence[Scoring] | None = None
    ) -> list[Trajectory]:
        """Run the rewards that have not run `ahead`, and return every process's trajectories."""
        for index, task in enumerate(self.tasks):
            task.score(task.own(trajectories), ahead[index] if ahead else None)
        gathered = self.processes.gather(trajectories)
        for task in self.tasks:  # only now, so that the columns are not sent between processes
            for trajectory in task.own(gathered):
                trajectory.columns = task.table.rows[trajectory.row]
        return gathered

    def score_ahead(self, trajectories: list[Trajectory]) -> list[Scoring]:
        """Run each task's rewards that may wait. Any thread may call this."""
        return [task.score_ahead(task.own(trajectories)) for task in self.tasks]

    @property
    def may_wait(self) -> bool:
        """Whether sampling waits for tools, environments, agents or servers."""
        return any(task.way.has_turns for task in self.tasks) or self.sampler.is_remote

    def waiting_for_samples(self) -> AbstractContextManager[None]:
        """Time that waiting."""
        if not self.may_wait:
            return nullcontext()
        return self.stopwatch.waiting(lambda: self.sampler.busy_seconds)

    def using(self, sampler: Sampler, stopwatch: Stopwatch) -> "Mixture":
        """Copy the tasks, for another thread."""
        return Mixture([replace(x, sampler=sampler, stopwatch=stopwatch) for x in self.tasks])

    def record_with(self, recorder: Recorder) -> None:
        for task in self.tasks:
            task.sampling = replace(task.sampling, recorder=recorder)
