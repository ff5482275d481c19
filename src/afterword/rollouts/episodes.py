"""Play multi-turn episodes in lock step, so that every turn is sampled as one batch."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from afterword._support.processes import Processes
from afterword.data.chats import Chat
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.model.codec import Codec, Text
from afterword.model.packing import Ids
from afterword.rollouts.environment import Environments, Failure, Step
from afterword.rollouts.history import Change, History
from afterword.rollouts.renderer import Renderer
from afterword.sampling.interface import Request, Sampler, Sampling
from afterword.trajectory import Row, Trajectory, Turn

log = logging.getLogger(__name__)


@dataclass
class _Episode:
    """The state of one episode under way."""

    environment: Any
    seed: tuple[int, ...]
    prompt: Text  # that it began with
    history: History
    prompt_ids: Ids  # of the current `Row`
    response_ids: Ids = ()
    is_action: tuple[bool, ...] = ()
    earlier: list[Row] = field(default_factory=list)
    actions: list[Trajectory] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    transcript: str = ""
    reward: float = 0.0
    is_over: bool = False
    is_done: bool = False  # by the environment's word, and not by a limit
    failure: str = ""

    def extend(self, ids: Ids, is_action: bool) -> None:
        self.response_ids += ids
        self.is_action += (is_action,) * len(ids)

    def fail(self, reason: str) -> None:
        self.failure, self.is_over = self.failure or reason, True


@dataclass
class Episodes:
    """The multi-turn rollouts of a table's rows in an environment.

    A `Row` grows for as long as each context continues the last; any other starts a new one.
    """

    environments: Environments
    table: PromptTable
    arguments: list[dict[str, Any]]  # each row's, for the chat template
    renderer: Renderer
    max_turns: int
    max_tokens: int  # in one context

    @classmethod
    def of(cls, settings: Any, table: PromptTable, codec: Codec) -> "Episodes | None":
        """Build from the settings; return None if they name no environment."""
        if settings.env is None:
            return None
        tokens = min(settings.max_episode_tokens or 2**62, codec.context_length or 2**62)
        environments = Environments(settings.env, table, settings.env_timeout)
        renderer = Renderer(codec, settings.chat_template_kwargs)
        arguments = [table.reader.arguments(index) for index in range(len(table.rows))]
        return cls(environments, table, arguments, renderer, settings.max_turns, tokens)

    def play(
        self,
        sampler: Sampler,
        sampling: Sampling,
        requests: Sequence[Request],
        indices: Sequence[int],
        processes: Processes,
    ) -> list[Trajectory]:
        """Play an episode for each request and table row. One that failed has no reward."""
        made = self.environments.reset([self.table.rows[index] for index in indices])
        begun = zip(requests, indices, made, strict=True)
        episodes = [self._begin(request, index, *x, sampling) for request, index, x in begun]
        for turn in range(self.max_turns):
            live = [episode for episode in episodes if not episode.is_over]
            # Sharded weights are gathered by all processes together, so all take as many turns.
            if not processes.any(bool(live)):
                break
            asked = [Request(e.prompt_ids + e.response_ids, (*e.seed, turn)) for e in live]
            actions = sampler.sample(asked, sampling)
            steps = self.environments.step(
                [e.environment for e in live], [a.completion for a in actions]
            )
            for episode, action, step in zip(live, actions, steps, strict=True):
                self._advance(episode, action, step, sampling)
        if failures := [episode.failure for episode in episodes if episode.failure]:
            reason = failures[0].rstrip(".")
            log.warning("Lost %d of %d episodes: %s.", len(failures), len(episodes), reason)
        return [self._trajectory(episode) for episode in episodes]

    def _begin(
        self, request: Request, index: int, environment: Any, prompt: Any, sampling: Sampling
    ) -> _Episode:
        content, own = self.table.contents[index], self.table.rows[index]["prompt"]
        chat = Chat([], self.arguments[index]) if isinstance(content, str) else content
        history = History(self.renderer, chat, self.renderer.prompt(content))
        episode = _Episode(environment, request.seed, own, history, request.prompt_ids)
        if isinstance(prompt, Failure):
            episode.fail(prompt.reason)
        elif prompt is not None:
            try:
                change = history.restarted(prompt, "The prompt from reset")
                episode.prompt = deepcopy(prompt)  # the environment may go on to change it
                episode.history, episode.prompt_ids = change.history, change.ids
            except UsageError as error:
                episode.fail(str(error).rstrip("."))
        if len(episode.prompt_ids) + sampling.max_new_tokens > self.max_tokens:
            episode.fail("its first prompt leaves no room within max_episode_tokens")
        return episode

    def _advance(
        self, episode: _Episode, action: Trajectory, step: Step | Failure, sampling: Sampling
    ) -> None:
        start = len(episode.response_ids)
        episode.extend(action.response_ids, is_action=True)
        place = len(episode.earlier), start, len(episode.response_ids)
        episode.turns.append(Turn(*place, action.completion, action.finish))
        episode.actions.append(action)
        episode.transcript += action.completion
        if isinstance(step, Failure):
            episode.fail(step.reason)
            return
        episode.reward += step.reward
        episode.is_done = step.done
        episode.is_over = step.done or len(episode.turns) == self.max_turns
        if episode.is_over:
            return
        try:
            history, text, ids, continues = self._change(episode.history, action, step)
        except UsageError as error:
            episode.fail(str(error).rstrip("."))
            return
        held = len(episode.prompt_ids + episode.response_ids) if continues else 0
        if held + len(ids) + sampling.max_new_tokens > self.max_tokens:
            episode.is_over = True
            return
        episode.history = history
        episode.transcript += text if continues else f"\n[new context]\n{text}"
        if continues:
            episode.extend(ids, is_action=False)
        else:
            episode.earlier.append(Row(episode.prompt_ids, episode.response_ids, episode.is_action))
            episode.prompt_ids, episode.response_ids, episode.is_action = ids, (), ()

    def _change(self, history: History, action: Trajectory, step: Step) -> Change:
        if step.context is not None:
            return history.restarted(step.context, "The context from step")
        codec, last = self.renderer.codec, action.response_ids[-1]
        ending = codec.decode([last]) if last in codec.eos_ids else ""
        return history.after(action.completion, ending, step.observation)

    def _trajectory(self, episode: _Episode) -> Trajectory:
        turns = episode.actions
        first = turns[0] if turns else Trajectory(prompt_ids=(), response_ids=())
        record = first.record
        if record is not None:
            records = [turn.record.tensors for turn in turns if turn.record]
            tensors = {k: torch.cat([x[k] for x in records]) for k in records[0]}
            record = replace(record, tensors=tensors)
        return replace(
            first,
            prompt_ids=episode.prompt_ids,
            response_ids=episode.response_ids,
            is_action=episode.is_action,
            earlier=tuple(episode.earlier),
            finish="eos" if episode.is_done and turns[-1].finish == "eos" else "length",
            sampler_logprobs=tuple(x for turn in turns for x in turn.sampler_logprobs),
            sampler_entropies=tuple(x for turn in turns for x in turn.sampler_entropies),
            record=record,
            prompt=episode.prompt,
            completion=episode.transcript,
            turns=tuple(episode.turns),
            reward=None if episode.failure else episode.reward,
            reward_parts={} if episode.failure else {self.environments.name: episode.reward},
            notes={"turns": len(turns)} | ({"failure": episode.failure} if episode.failure else {}),
        )
