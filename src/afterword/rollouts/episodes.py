"""Episodes of many turns, played in step with each other so that every turn is one batch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
import torch

from afterword.data.table import Table
from afterword.policy.sampler import Request, Sampler, Sampling
from afterword.policy.stream import Ids
from afterword.policy.text import Codec, Text
from afterword.processes import Processes
from afterword.rollouts.environment import Environments, Failure, Step
from afterword.trajectory import Row, Trajectory

log = logging.getLogger(__name__)


@dataclass
class _Episode:
    environment: Any
    seed: tuple[int, ...]
    context: Text  # as the environment knows it
    prompt_ids: Ids  # of the current row
    response_ids: Ids = ()
    is_action: tuple[bool, ...] = ()
    earlier: list[Row] = field(default_factory=list)
    turns: list[Trajectory] = field(default_factory=list)
    transcript: str = ""
    reward: float = 0.0
    is_over: bool = False
    is_done: bool = False  # by the environment's word, and not by a limit
    failure: str = ""

    def extend(self, ids: Ids, is_action: bool) -> None:
        self.response_ids += ids
        self.is_action += (is_action,) * len(ids)


@dataclass
class Episodes:
    """A row grows for as long as each context continues the last; any other starts a new row."""

    environments: Environments
    codec: Codec
    template_arguments: dict[str, Any]
    max_turns: int
    max_tokens: int  # in one context

    @classmethod
    def of(cls, settings: Any, table: Table, codec: Codec) -> "Episodes | None":
        if settings.env is None:
            return None
        tokens = min(settings.max_episode_tokens or 2**62, codec.context_length or 2**62)
        environments = Environments(settings.env, table, settings.env_timeout)
        return cls(environments, codec, settings.chat_template_kwargs, settings.max_turns, tokens)

    def play(
        self,
        sampler: Sampler,
        sampling: Sampling,
        requests: Sequence[Request],
        rows: Sequence[dict[str, Any]],
        processes: Processes,
    ) -> list[Trajectory]:
        """One trajectory per request. An episode whose environment failed has no reward."""
        begun = zip(requests, rows, self.environments.reset(rows), strict=True)
        episodes = [self._begin(request, row, *made, sampling) for request, row, made in begun]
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
            log.warning("Lost %d of %d episodes: %s.", len(failures), len(episodes), failures[0])
        return [self._trajectory(episode) for episode in episodes]

    def _begin(
        self,
        request: Request,
        row: dict[str, Any],
        environment: Any,
        prompt: Any,
        sampling: Sampling,
    ) -> _Episode:
        episode = _Episode(environment, request.seed, row["prompt"], request.prompt_ids)
        if isinstance(prompt, Failure):
            episode.failure = prompt.reason
        elif prompt is not None:
            episode.context, episode.prompt_ids = prompt, self._opened(self._render(prompt))
        if len(episode.prompt_ids) + sampling.max_new_tokens > self.max_tokens:
            episode.failure = "its first prompt leaves no room within max_episode_tokens"
        episode.is_over = bool(episode.failure)
        return episode

    def _advance(
        self, episode: _Episode, action: Trajectory, step: Step | Failure, sampling: Sampling
    ) -> None:
        episode.extend(action.response_ids, is_action=True)
        episode.turns.append(action)
        episode.transcript += action.completion
        if isinstance(step, Failure):
            episode.failure, episode.is_over = step.reason, True
            return
        episode.reward += step.reward
        episode.is_done = step.done
        episode.is_over = step.done or len(episode.turns) == self.max_turns
        if episode.is_over:
            return
        try:
            context, text, continues = self._next_context(episode.context, action, step)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            episode.failure, episode.is_over = (
                f"its observation does not fit the context ({error})",
                True,
            )
            return
        ids = next(self.codec.encode([text])) if continues else self._opened(text)
        held = len(episode.prompt_ids + episode.response_ids) if continues else 0
        if held + len(ids) + sampling.max_new_tokens > self.max_tokens:
            episode.is_over = True
            return
        episode.context = context
        episode.transcript += text if continues else f"\n[new context]\n{text}"
        if continues:
            episode.extend(ids, is_action=False)
        else:
            episode.earlier.append(Row(episode.prompt_ids, episode.response_ids, episode.is_action))
            episode.prompt_ids, episode.response_ids, episode.is_action = ids, (), ()

    def _next_context(
        self, context: Text, action: Trajectory, step: Step
    ) -> tuple[Text, str, bool]:
        """The new context; and either the text that continues the old one, or all of its own."""
        if step.context is not None:
            return step.context, self._render(step.context), False
        if isinstance(context, str):
            if not isinstance(step.observation, str):
                raise TypeError("it is messages, and the prompt is plain text")
            return context + action.completion + step.observation, step.observation, True
        replies = step.observation
        if isinstance(replies, str):
            replies = [{"role": "user", "content": replies}]
        new = [*context, {"role": "assistant", "content": action.completion}, *replies]
        before, after = self._render(context), self._render(new)
        ending = action.response_ids[-1:] if action.response_ids[-1] in self.codec.eos_ids else ()
        # Templates often trim a reply; the ids stay as they were sampled all the same.
        for said in (action.completion, action.completion.strip()):
            if after.startswith(known := before + said + self.codec.decode(ending)):
                return new, after[len(known) :], True
        return new, after, False  # the template rewrote it, as some do with earlier thinking

    def _render(self, context: Text) -> str:
        return self.codec.render(context, self.template_arguments)

    def _opened(self, text: str) -> Ids:
        return self.codec.opened(next(self.codec.encode([text])))

    def _trajectory(self, episode: _Episode) -> Trajectory:
        turns = episode.turns
        first = turns[0] if turns else Trajectory(prompt_ids=(), response_ids=())
        record = first.record
        if record is not None:
            records = [turn.record.tensors for turn in turns if turn.record]
            record = replace(
                record, tensors={k: torch.cat([x[k] for x in records]) for k in records[0]}
            )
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
            completion=episode.transcript,
            reward=None if episode.failure else episode.reward,
            reward_parts={} if episode.failure else {self.environments.name: episode.reward},
            notes={"turns": len(turns)} | ({"failure": episode.failure} if episode.failure else {}),
        )
