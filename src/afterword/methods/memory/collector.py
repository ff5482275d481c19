"""Play episodes through the memory in lock step, so that every turn is one batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from afterword._support import seeds
from afterword._support.stopwatch import Stopwatch
from afterword.chat.thinking import Thinking
from afterword.distributed.group import ProcessGroup
from afterword.methods.memory.policy import Answer, MemoryPolicy, Past
from afterword.methods.memory.scripts import Line, Script
from afterword.rewards.reward import Completion, RewardBatch
from afterword.rewards.scorer import Scorer
from afterword.rollouts.evaluation import SAMPLES_PER_ROUND, evaluation_metrics
from afterword.rollouts.summary import Metrics, mean
from afterword.rollouts.task import add_score, completion_of
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.trajectory import Trajectory


@dataclass
class Episode:
    """One playing of a script, with what it has written to its memory so far."""

    script: Script
    seed: tuple[int, ...]
    group: int
    carried: Script = field(default_factory=list)  # written to the memory before it begins

    def __post_init__(self) -> None:
        self.past = Past(self.seed, [line.ids for line in self.carried], len(self.carried))
        self.history: list[dict[str, str | None]] = []

    def answer(self, line: Line, trajectory: Trajectory) -> Answer:
        """Wrap a turn's trajectory with the past that it read."""
        turn = replace(trajectory, group=self.group, row=line.turn.index, prompt=line.turn.query)
        return Answer(**vars(turn), past=self.past, written=len(self.past.writes))

    def as_written(self) -> list[Answer]:
        """Return the data's own answers, after the opening turn, for supervised training."""
        answers = []
        for place, line in enumerate(self.script):
            if place and line.answer_ids:
                written = Trajectory(prompt_ids=line.prompt_ids, response_ids=line.answer_ids)
                answers.append(self.answer(line, written))
            self.past.writes.append(line.ids)
        return answers


@dataclass
class MemoryCollector:
    """A collector that samples and scores episodes, turn by turn, through the memory."""

    memory_policy: MemoryPolicy
    sampling: SamplingParams
    thinking: Thinking
    scorer: Scorer
    teacher_forcing: bool = False
    control: str = "intact"  # or what is done to the memory just before each question
    steps: int = 0  # of the whole run, for rewards that follow a schedule
    epochs: float = 0.0  # passes over this stage's data in as many steps
    processes: ProcessGroup = field(default_factory=ProcessGroup)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def collect(self, episodes: Sequence[Episode]) -> list[Answer]:
        """Play episodes and return their scored turns, episode by episode.

        Each process plays its share, and all get the whole.
        """
        own = self.processes.shares(episodes)[self.processes.rank]
        with self.stopwatch("sample"), self.memory_policy.policy.fixed_weights(sampling=True):
            played = sorted(self._play(own), key=lambda pair: pair[0].group) if own else []
        if played:
            with self.stopwatch("reward"):
                completions, step = [pair[1] for pair in played], self.memory_policy.policy.version
                batch = RewardBatch(completions, step, self.steps, epochs=self.epochs)
                for (answer, _), score in zip(played, self.scorer.score(batch), strict=True):
                    add_score(answer, score)
        return self.processes.gather([answer for answer, _ in played])

    def evaluate(self, scripts: Sequence[Script], seed: int) -> tuple[Metrics, list[Trajectory]]:
        """Score held-out scripts, always from an empty memory and with the same random numbers."""
        episodes = [Episode(x, (seed, seeds.EVALUATION, i), i) for i, x in enumerate(scripts)]
        # Even rounds, so that no episode is left without others to be shuffled with.
        rounds = ProcessGroup(size=-(-len(episodes) // (SAMPLES_PER_ROUND * self.processes.size)))
        answers: list[Trajectory] = []
        for part in rounds.shares(episodes):
            self.memory_policy.forget()
            answers += self.collect(part)
        self.memory_policy.forget()
        metrics = evaluation_metrics(answers)
        if self.control == "shuffled":
            metrics["donor/match"] = mean(answer.notes.get("matches_donor") for answer in answers)
        return metrics, answers

    @torch.no_grad()
    def _play(self, episodes: Sequence[Episode]) -> list[tuple[Answer, Completion]]:
        memory_policy, played = self.memory_policy, []
        memory_policy.encode(
            line.ids
            for episode in episodes
            for line in [*episode.carried, *(x for x in episode.script if not x.turn.is_scored)]
        )
        states = memory_policy.starts([episode.past for episode in episodes])
        for turn in range(max(len(episode.script) for episode in episodes)):
            lines = {i: e.script[turn] for i, e in enumerate(episodes) if turn < len(e.script)}
            asked = {place: line for place, line in lines.items() if line.turn.is_scored}
            answers = self._ask(episodes, asked, states, turn) if asked else {}
            for place, line in lines.items():
                episode, ids, text = episodes[place], line.ids, line.turn.answer
                if answer := answers.get(place):
                    played.append((answer, self._completion(episode, line, answer)))
                    if not self.teacher_forcing:
                        ids, text = answer.prompt_ids + answer.response_ids, answer.completion
                episode.past.writes.append(ids)
                episode.history.append({"query": line.turn.query, "answer": text})
            going_on = [place for place in lines if turn + 1 < len(episodes[place].script)]
            turns = [episodes[place].past.writes[-1] for place in going_on]
            states = memory_policy.write(states, going_on, turns)
        return played

    def _ask(
        self, episodes: Sequence[Episode], asked: dict[int, Line], states: Tensor, turn: int
    ) -> dict[int, Answer]:
        donors = _donors(asked) if self.control == "shuffled" else {}
        read = states[[donors.get(place, place) for place in asked]]
        for index, place in enumerate(asked):
            if self.control != "intact" and place not in donors:
                read[index] = self.memory_policy.memory.reset(episodes[place].seed)
        requests = [
            SampleRequest(x.prompt_ids, (*episodes[i].seed, turn)) for i, x in asked.items()
        ]
        sampled, answers = self.memory_policy.answer(requests, self.sampling, read), {}
        mean_slots = read.mean(2).flatten(1).cpu()
        for place, trajectory, pooled in zip(asked, sampled, mean_slots, strict=True):
            answers[place] = answer = episodes[place].answer(asked[place], trajectory)
            answer.pooled = pooled.clone()  # or gathering would send the whole tensor with each
            if place in donors:
                expected = asked[donors[place]].turn.answer
                answer.notes["matches_donor"] = trajectory.completion.strip() == expected
        return answers

    def _completion(self, episode: Episode, line: Line, answer: Answer) -> Completion:
        columns = line.turn.columns | {"history": list(episode.history), "mode": line.mode}
        return completion_of(answer, columns, line.turn.where, self.thinking)


def _donors(asked: dict[int, Line]) -> dict[int, int]:
    """Choose whose memory each episode gets: the next with the same question, or else with any."""
    by_query = defaultdict(list)
    for place, line in asked.items():
        by_query[line.prompt_ids].append(place)
    rings = [ring for ring in (list(asked), *by_query.values()) if len(ring) > 1]
    return {place: ring[(i + 1) % len(ring)] for ring in rings for i, place in enumerate(ring)}
