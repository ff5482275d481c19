"""Play multi-turn episodes in an environment, and make a trajectory of each."""

import zlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from afterword.chat.codec import Codec, Ids, Text
from afterword.chat.history import Change, History
from afterword.chat.joining import joined
from afterword.chat.messages import Chat, Message
from afterword.chat.renderer import Renderer
from afterword.chat.sizes import SizeLimit
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rollouts.episodes.calls import Failure, UserCall
from afterword.rollouts.episodes.environment import Environments, Step, Truncated
from afterword.rollouts.episodes.failures import warn_of_failures
from afterword.rollouts.episodes.pacing import Play, at_own_pace, in_lock_step
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.settings.online import TaskSettings
from afterword.trajectory import Trajectory


@dataclass
class _Episode:
    """The state of one episode under way."""

    prompt: Text  # that it began with
    history: History
    context: Ids  # of the next action
    actions: list[Trajectory] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # for people to read
    transcript: str = ""
    reward: float = 0.0
    is_over: bool = False
    is_done: bool = False  # by the environment's word, and not by a limit
    failure: str = ""
    has_crashed: bool = False  # the environment raised at one of the model's actions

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
    lock_step: bool

    def __post_init__(self) -> None:
        self._size_limit = SizeLimit(self.renderer.codec, self.max_tokens)

    @classmethod
    def of(cls, settings: TaskSettings, table: PromptTable, codec: Codec) -> "Episodes | None":
        """Build from the settings; return None if they name no environment."""
        if settings.episodes.env is None:
            return None
        tokens = codec.context_limit(settings.episodes.max_episode_tokens)
        environments = Environments(settings.episodes.env, table, settings.episodes.env_timeout)
        renderer = Renderer(codec, settings.inputs.chat_template_kwargs)
        arguments = [table.reader.arguments(index) for index in range(len(table.rows))]
        return cls(
            environments,
            table,
            arguments,
            renderer,
            settings.episodes.max_turns,
            tokens,
            settings.episodes.lock_step,
        )

    def play(
        self,
        sampler: Sampler,
        sampling: SamplingParams,
        requests: Sequence[SampleRequest],
        indices: Sequence[int],
    ) -> list[Trajectory]:
        """Play an episode for each request and table row. One that failed has no reward."""
        closers: dict[Play, UserCall] = {}
        for request, index in zip(requests, indices, strict=True):
            made: list[Any] = []
            closers[self._play(request, index, sampling, made)] = self.environments.close(made)
        with sampler.serving():
            drive = in_lock_step if self.lock_step else at_own_pace
            trajectories = drive(list(closers), self.environments, sampler, sampling, closers)
        warn_of_failures(trajectories, requests)
        return trajectories

    def _play(
        self, request: SampleRequest, index: int, sampling: SamplingParams, made: list[Any]
    ) -> Play:
        # The seed leaves out the sample's own number, so that a group plays one game.
        seed = zlib.crc32(repr((request.seed[:-1], index)).encode())
        begun = yield self.environments.reset(self.table.rows[index], seed, made)
        environment, prompt = (None, begun) if isinstance(begun, Failure) else begun
        episode = self._begin(request, index, prompt, sampling)
        while not episode.is_over:
            turn = len(episode.actions)
            action = yield request.later(episode.context, turn)
            step = yield self.environments.step(environment, action.completion)
            self._advance(episode, action, step, sampling)
        return self._trajectory(episode)

    def _begin(
        self, request: SampleRequest, index: int, prompt: Any, sampling: SamplingParams
    ) -> _Episode:
        content, own = self.table.contents[index], self.table.rows[index]["prompt"]
        chat = Chat([], self.arguments[index]) if isinstance(content, str) else content
        history = History(self.renderer, chat, self.renderer.prompt(content))
        episode = _Episode(own, history, request.prompt_ids)
        if isinstance(prompt, Failure):
            episode.fail(prompt.reason)
        elif prompt is not None and self._is_too_long("reset", prompt):
            episode.fail("its first prompt leaves no room within max_episode_tokens")
        elif prompt is not None:
            try:
                change = history.restarted(prompt, "The prompt from reset")
                episode.prompt = deepcopy(prompt)  # the environment may go on to change it
                episode.history, episode.context = change.history, change.ids
            except UsageError as error:
                episode.fail(str(error).rstrip("."))
        if len(episode.context) + sampling.max_new_tokens > self.max_tokens:
            episode.fail("its first prompt leaves no room within max_episode_tokens")
        return episode

    def _advance(
        self, episode: _Episode, action: Trajectory, step: Step | Failure, sampling: SamplingParams
    ) -> None:
        episode.messages.append({"role": "assistant", "content": action.completion})
        episode.actions.append(action)
        episode.transcript += action.completion
        if isinstance(step, Failure):
            episode.fail(step.reason)
            episode.has_crashed = step.has_crashed
            return
        episode.reward += step.reward
        episode.is_done = step.done and not isinstance(step, Truncated)
        episode.is_over = step.done or len(episode.actions) == self.max_turns
        shown = step.observation if step.context is None else step.context
        if episode.is_over or self._is_too_long("step", shown):
            episode.is_over = True
            return
        try:
            history, text, ids, continues = self._change(episode.history, action, step)
        except UsageError as error:
            episode.fail(str(error).rstrip("."))
            return
        context = episode.context + action.response_ids + ids if continues else ids
        if len(context) + sampling.max_new_tokens > self.max_tokens:
            episode.is_over = True
            return
        episode.history, episode.context = history, context
        episode.transcript += text if continues else f"\n[new context]\n{text}"
        if continues and isinstance(step.observation, list):
            episode.messages += step.observation
        else:
            role, shown = ("environment", step.observation) if continues else ("new context", text)
            episode.messages.append({"role": role, "content": shown})

    def _is_too_long(self, method: str, content: str | list[Message]) -> bool:
        return self._size_limit.refuses(f"{self.environments.name}.{method}", content)

    def _change(self, history: History, action: Trajectory, step: Step) -> Change:
        if step.context is not None:
            return history.restarted(step.context, "The context from step")
        codec, last = self.renderer.codec, action.response_ids[-1]
        ending = codec.decode([last]) if last in codec.eos_ids else ""
        return history.after(action.completion, ending, step.observation)

    def _trajectory(self, episode: _Episode) -> Trajectory:
        turns = episode.actions
        whole = joined(turns) if turns else Trajectory(prompt_ids=episode.context, response_ids=())
        notes: dict[str, Any] = {"turns": len(turns)}
        if episode.failure:
            notes["failure"] = episode.failure
        if episode.has_crashed:
            notes["crashed"] = True
        return replace(
            whole,
            finish=whole.finish if episode.is_done else "length",
            prompt=episode.prompt,
            completion=episode.transcript,
            messages=episode.messages,
            reward=None if episode.failure else episode.reward,
            reward_parts={} if episode.failure else {self.environments.name: episode.reward},
            notes=notes,
        )
