"""Sample groups of completions and score them. Each process does its share; all get the whole."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from afterword._support.stopwatch import Stopwatch
from afterword.chat.codec import Codec
from afterword.chat.thinking import Thinking
from afterword.data.prompts import PromptTable
from afterword.data.table import Table
from afterword.distributed.group import ProcessGroup
from afterword.rewards.reward import Completion, RewardBatch
from afterword.rewards.scorer import Parts, Score, Scorer
from afterword.rollouts.agents.agents import Agents
from afterword.rollouts.episodes.environments import Episodes
from afterword.rollouts.episodes.tools import Tools
from afterword.rollouts.prompts import Prompt
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.settings.online import TaskSettings
from afterword.trajectory import Trajectory

# Notes that say how an episode went. What a reward logs under such a name must not replace them.
_OWN_NOTES = {"failure", "crashed", "failed_rewards", "logged", "turns", "forks"}
_OWN_NOTES |= {"tool_calls", "tool_failures", "tool_calls_not_run"}


class EpisodeRunner(Protocol):
    """What makes each sample an episode of several turns."""

    def play(
        self,
        sampler: Sampler,
        sampling: SamplingParams,
        requests: Sequence[SampleRequest],
        indices: Sequence[int],
    ) -> list[Trajectory]:
        """Play an episode for each request and table row. One that failed has a `failure` note."""


def episodes_of(settings: TaskSettings, table: PromptTable, codec: Codec) -> EpisodeRunner | None:
    """Build the runner that the settings name; return None if samples are single completions."""
    if settings.episodes.has_agent:
        return Agents(settings, table, codec)
    return Episodes.of(settings, table, codec) or Tools.of(settings, table, codec)


class Scoring(NamedTuple):
    """One process's sampled trajectories, on their way through the rewards."""

    trajectories: list[Trajectory]
    batch: RewardBatch | None = None  # None if there is nothing to score
    ready: Parts | None = None  # of the rewards that have run ahead


@dataclass
class Collector:
    """A sampler and a scorer for the prompts of one table."""

    table: Table
    prompts: list[Prompt]
    sampler: Sampler
    sampling: SamplingParams
    group_size: int
    thinking: Thinking
    scorer: Scorer | None
    steps: int = 0  # of the whole run, for rewards that follow a schedule
    processes: ProcessGroup = field(default_factory=ProcessGroup)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    episodes: EpisodeRunner | None = None
    epochs: float = 0.0  # passes over the training data in all those steps

    def collect(
        self, prompts: Sequence[Prompt], seed: tuple[int, ...], first_group: int = 0
    ) -> list[Trajectory]:
        """Sample and score a group for each prompt, and return every process's trajectories.

        A sample's random numbers depend on `seed` and on its index, and on nothing else.
        """
        return self.finish(self.scoring(self.sample(prompts, seed, first_group)))

    def sample(
        self, prompts: Sequence[Prompt], seed: tuple[int, ...], first_group: int = 0
    ) -> list[Trajectory]:
        """Sample this process's share of the groups."""
        groups = self.processes.shares(list(enumerate(prompts, first_group)))[self.processes.rank]
        members = [(g, prompt, m) for g, prompt in groups for m in range(self.group_size)]
        requests = [
            SampleRequest(p.ids, (*seed, g * self.group_size + m), self.table.where(p.index), g)
            for g, p, m in members
        ]
        with self.stopwatch("sample"), self.waiting_for_samples():
            if self.episodes is None:
                trajectories = self.sampler.sample(requests, self.sampling)
            else:
                indices = [prompt.index for _, prompt, _ in members]
                trajectories = self.episodes.play(self.sampler, self.sampling, requests, indices)
        for trajectory, (group, prompt, _) in zip(trajectories, members, strict=True):
            trajectory.group, trajectory.row = group, prompt.index
            if self.episodes is None:
                trajectory.prompt = self.table.rows[prompt.index]["prompt"]
        return trajectories

    def scoring(self, trajectories: list[Trajectory]) -> Scoring:
        """Prepare what the rewards will see of the trajectories that have not failed."""
        table, unfailed = self.table, [x for x in trajectories if "failure" not in x.notes]
        if not (self.scorer and self.scorer.rewards and unfailed):
            return Scoring(trajectories)
        with self.stopwatch("reward"):
            completions = [
                completion_of(x, table.rows[x.row], table.where(x.row), self.thinking)
                for x in unfailed
            ]
        batch = RewardBatch(completions, unfailed[0].version, self.steps, epochs=self.epochs)
        return Scoring(trajectories, batch)

    def score_ahead(self, scoring: Scoring) -> Scoring:
        """Run the rewards that may wait. Any thread may call this."""
        if self.scorer and scoring.batch and self.scorer.waiting_rewards:
            return scoring._replace(ready=self.scorer.score_ahead(scoring.batch))
        return scoring

    def finish(self, scoring: Scoring) -> list[Trajectory]:
        """Run the remaining rewards, and return every process's trajectories."""
        if self.scorer and scoring.batch:
            may_wait = self.scorer.waiting_rewards and scoring.ready is None
            waiting = self.stopwatch.waiting(time.thread_time) if may_wait else nullcontext()
            with self.stopwatch("reward"), waiting:
                scores = self.scorer.score(scoring.batch, scoring.ready)
            unfailed = [x for x in scoring.trajectories if "failure" not in x.notes]
            for trajectory, score in zip(unfailed, scores, strict=True):
                add_score(trajectory, score)
        return self.processes.gather(scoring.trajectories)

    def waiting_for_samples(self) -> AbstractContextManager[None]:
        """Time what passes in tools, environments, agents and servers."""
        if self.episodes is None and not self.sampler.is_remote:
            return nullcontext()
        return self.stopwatch.waiting(lambda: self.sampler.busy_seconds)


def add_score(trajectory: Trajectory, score: Score) -> None:
    """Add the rewards' score to any that the episode earned. If a reward failed, it has none."""
    totals = [total for total in (trajectory.reward, score.total) if total is not None]
    trajectory.reward = sum(totals) if totals and not score.failures else None
    trajectory.reward_parts = trajectory.reward_parts | score.parts
    notes = {f"logged/{k}" if k in _OWN_NOTES else k: x for k, x in score.notes.items()}
    if score.logged:
        notes["logged"] = score.logged
    if score.failures:
        notes["failed_rewards"] = score.failures
    trajectory.notes = trajectory.notes | notes


def completion_of(
    trajectory: Trajectory, columns: dict[str, Any], where: str, thinking: Thinking
) -> Completion:
    """Turn a trajectory into what rewards see: its text, with and without the thinking."""
    # Where the template opened a thinking span, a format check needs to see its tag.
    text = thinking.opening(trajectory.rows[0].prompt_ids) + trajectory.completion
    answer = thinking.answer(text, cut_off=trajectory.finish == "length")
    replies, answers = [], []
    for turn in trajectory.turns:
        prompt_ids, response_ids, _ = trajectory.rows[turn.row]
        replies.append(thinking.opening(prompt_ids + response_ids[: turn.start]) + turn.text)
        answers.append(thinking.answer(replies[-1], cut_off=turn.finish == "length"))
    own = tuple(replies or [text]), tuple(answers or [answer])
    # An environment's episode is scored as its transcript, and its messages are only for reading.
    messages = trajectory.messages if "tool_calls" in trajectory.notes else ()
    # An episode's own finish is "length" at max_turns too, though its last reply is whole.
    finish = trajectory.turns[-1].finish if trajectory.turns else trajectory.finish
    ids = trajectory.action_ids
    return Completion(columns, where, text, answer, ids, *own, messages, finish == "length")
