"""Sample groups of completions and score them. Each process does its share; all get the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from afterword._support.processes import Processes
from afterword._support.stopwatch import Stopwatch
from afterword.data.table import Table
from afterword.rewards.reward import Batch, Completion
from afterword.rewards.scorer import Scorer
from afterword.rollouts.episodes import Episodes
from afterword.rollouts.prompts import Prompt
from afterword.rollouts.thinking import Thinking
from afterword.sampling.interface import Request, Sampler, Sampling
from afterword.trajectory import Trajectory


@dataclass
class Collector:
    table: Table
    prompts: list[Prompt]
    sampler: Sampler
    sampling: Sampling
    group_size: int
    thinking: Thinking
    scorer: Scorer | None
    steps: int = 0  # of the whole run, for rewards that follow a schedule
    processes: Processes = field(default_factory=Processes)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    episodes: Episodes | None = None
    epochs: float = 0.0  # passes over the training data in all those steps

    def collect(
        self, prompts: Sequence[Prompt], seed: tuple[int, ...], first_group: int = 0
    ) -> list[Trajectory]:
        """A sample's random numbers depend on `seed` and on its index, and on nothing else."""
        groups = self.processes.shares(list(enumerate(prompts, first_group)))[self.processes.rank]
        slots = [(g, prompt, member) for g, prompt in groups for member in range(self.group_size)]
        requests = [Request(p.ids, (*seed, g * self.group_size + m)) for g, p, m in slots]
        with self.stopwatch("sample"):
            if self.episodes is None:
                rows = self.sampler.sample(requests, self.sampling)
            else:
                indices = [prompt.index for _, prompt, _ in slots]
                rows = self.episodes.play(
                    self.sampler, self.sampling, requests, indices, self.processes
                )
        for row, (group, prompt, _) in zip(rows, slots, strict=True):
            row.group, row.row = group, prompt.index
            if self.episodes is None:
                row.prompt = self.table.rows[prompt.index]["prompt"]
        whole = [row for row in rows if "failure" not in row.notes]
        if self.scorer and self.scorer.rewards and whole:
            with self.stopwatch("reward"):
                self._score(self.scorer, whole)
        return self.processes.gather(rows)

    def _score(self, scorer: Scorer, rows: list[Trajectory]) -> None:
        table = self.table
        completions = [
            completion_of(row, table.rows[row.row], table.where(row.row), self.thinking)
            for row in rows
        ]
        scores = scorer.score(Batch(completions, rows[0].version, self.steps, epochs=self.epochs))
        for row, score in zip(rows, scores, strict=True):
            totals = [total for total in (row.reward, score.total) if total is not None]
            row.reward = sum(totals) if totals else None
            row.reward_parts, row.notes = row.reward_parts | score.parts, row.notes | score.notes


def completion_of(
    row: Trajectory, columns: dict[str, Any], where: str, thinking: Thinking
) -> Completion:
    # Where the template opened a thinking span, a format check needs to see its tag.
    text = thinking.opening(row.rows[0].prompt_ids) + row.completion
    answer = thinking.answer(text, cut_off=row.finish == "length")
    replies, answers = [], []
    for turn in row.turns:
        prompt_ids, response_ids, _ = row.rows[turn.row]
        replies.append(thinking.opening(prompt_ids + response_ids[: turn.start]) + turn.text)
        answers.append(thinking.answer(replies[-1], cut_off=turn.finish == "length"))
    own = tuple(replies or [text]), tuple(answers or [answer])
    return Completion(columns, where, text, answer, row.action_ids, *own)
