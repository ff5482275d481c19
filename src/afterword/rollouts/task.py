"""A task: rows, a way to play them, and rewards."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from afterword._support.stopwatch import Stopwatch
from afterword.chat.codec import Codec
from afterword.chat.messages import Json
from afterword.chat.pictures.picture import rows_have_pictures
from afterword.chat.thinking import Thinking
from afterword.data.prompts import PromptTable
from afterword.data.table import Table
from afterword.distributed.group import ProcessGroup
from afterword.rewards.reward import Completion, RewardBatch
from afterword.rewards.scorer import Parts, Score, Scorer
from afterword.rollouts.agents.agents import AgentWay
from afterword.rollouts.episodes.environment_way import EnvironmentWay
from afterword.rollouts.episodes.factory_way import FactoryWay
from afterword.rollouts.episodes.openenv_way import OpenEnvWay
from afterword.rollouts.episodes.tools import ToolWay
from afterword.rollouts.episodes.way import OneTurn, Rollout, Way
from afterword.rollouts.prompts import EncodedPrompt
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.settings.online import TaskSettings
from afterword.trajectory import Trajectory

# Notes that say how an episode went. What a reward logs under such a name must not replace them.
_OWN_NOTES = {"failure", "crashed", "failed_rewards", "logged", "turns", "forks"}
_OWN_NOTES |= {"tool_calls", "tool_failures", "tool_calls_not_run", "failed_checks"}


def way_of(settings: TaskSettings, table: PromptTable, codec: Codec) -> Way:
    """Build the way to play a table's rows that the settings name."""
    if settings.episodes.has_agent:
        return AgentWay(settings, table, codec)
    if settings.episodes.has_factory:
        return FactoryWay(settings, table, codec)
    if settings.episodes.openenv_url:
        return OpenEnvWay(settings, table, codec)
    if settings.episodes.env is not None:
        return EnvironmentWay(settings, table, codec)
    return ToolWay(settings, table, codec) if settings.episodes.tools else OneTurn(table)


class Scoring(NamedTuple):
    """What rewards see of a batch, with the scores of any that have run ahead."""

    batch: RewardBatch | None  # None if there is nothing to score
    ready: Parts | None = None


@dataclass
class Task:
    """The rows of one table, with how they are played and scored."""

    table: Table
    prompts: list[EncodedPrompt]
    way: Way
    sampler: Sampler
    sampling: SamplingParams
    group_size: int
    thinking: Thinking
    scorer: Scorer | None
    steps: int = 0  # of the whole run, for rewards that follow a schedule
    epochs: float = 0.0  # passes over the training data in all those steps
    processes: ProcessGroup = field(default_factory=ProcessGroup)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    checker: Scorer | None = None  # of held-out rows: `eval_reward`
    name: str = ""  # if it is one of several
    weight: float = 1.0

    def own(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """Pick this task's trajectories out of a batch."""
        return [x for x in trajectories if x.task == self.name]

    def rollout(self, prompt: EncodedPrompt, group: int, seed: tuple[int, ...]) -> Rollout:
        request = SampleRequest(prompt.ids, seed, self.table.where(prompt.index), group)
        return Rollout(self.way, prompt.index, request, self.sampling, self.sampler)

    def score(self, trajectories: list[Trajectory], ahead: Scoring | None = None) -> None:
        """Give trajectories their rewards, running those that have not run `ahead`."""
        batch, ready = ahead or Scoring(self._reward_batch(trajectories))
        if self.scorer and batch:
            may_wait = self.scorer.waiting_rewards and ready is None
            waiting = self.stopwatch.waiting(time.thread_time) if may_wait else nullcontext()
            with self.stopwatch("reward"), waiting:
                scores = self.scorer.score(batch, ready)
            for trajectory, score in zip(_unfailed(trajectories), scores, strict=True):
                add_score(trajectory, score)
        if self.checker:
            self._check(trajectories, self.checker, batch)
        for trajectory in trajectories:
            if trajectory.environment:
                trajectory.environment.give_back(trajectory.environment.instance)
                trajectory.environment = None

    def score_ahead(self, trajectories: list[Trajectory]) -> Scoring:
        """Run the rewards that may wait. Any thread may call this."""
        batch = self._reward_batch(trajectories)
        if self.scorer and batch and self.scorer.waiting_rewards:
            return Scoring(batch, self.scorer.score_ahead(batch))
        return Scoring(batch)

    def _check(
        self, trajectories: list[Trajectory], checker: Scorer, batch: RewardBatch | None
    ) -> None:
        for trajectory in trajectories:  # so that a failed episode counts against the model
            trajectory.check_parts = dict.fromkeys(reward.name for reward in checker.rewards)
        if batch:
            with self.stopwatch("reward"):
                scores = checker.score(replace(batch, logged={}))
            for trajectory, score in zip(_unfailed(trajectories), scores, strict=True):
                _add_check(trajectory, score)

    def _reward_batch(self, trajectories: list[Trajectory]) -> RewardBatch | None:
        table, unfailed = self.table, _unfailed(trajectories)
        is_scored = self.checker or (self.scorer and self.scorer.rewards)
        if not (is_scored and unfailed):
            return None
        with self.stopwatch("reward"):
            completions = [
                completion_of(x, table.rows[x.row], table.where(x.row), self.thinking)
                for x in unfailed
            ]
        return RewardBatch(completions, unfailed[0].version, self.steps, epochs=self.epochs)


def _unfailed(trajectories: list[Trajectory]) -> list[Trajectory]:
    return [x for x in trajectories if "failure" not in x.notes]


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


def _add_check(trajectory: Trajectory, score: Score) -> None:
    trajectory.check, trajectory.check_parts = score.total, score.parts
    notes = {f"check/{name}": x for name, x in (score.notes | score.logged).items()}
    if score.failures:
        notes["failed_checks"] = score.failures
    trajectory.notes = trajectory.notes | notes


def completion_of(
    trajectory: Trajectory, columns: Json, where: str, thinking: Thinking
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
    completion = Completion(columns, where, text, answer, ids, *own, messages, finish == "length")
    if rows_have_pictures(trajectory.rows):
        completion = replace(completion, has_pictures=True)
    if trajectory.environment:  # whose reset has added to the prompt
        row = columns | {"prompt": trajectory.prompt}
        return replace(completion, row=row, environment=trajectory.environment.instance)
    return completion
