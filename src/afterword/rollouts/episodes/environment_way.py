"""Play episodes in a user's environment."""

import zlib
from collections.abc import Generator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from afterword.chat.codec import Codec, Text
from afterword.chat.context import TurnContext
from afterword.chat.joining import joined
from afterword.chat.messages import Chat, Message
from afterword.chat.pictures.parts import in_parts, unmarked
from afterword.chat.renderer import Renderer
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rollouts.episodes.calls import UserCall
from afterword.rollouts.episodes.environment import Environments, Step, Truncated
from afterword.rollouts.episodes.failures import Failure, failed
from afterword.rollouts.episodes.way import Limits, Play, Rollout, Way
from afterword.sampling.interface import SampleRequest
from afterword.settings.episodes import EpisodeSettings
from afterword.settings.online import TaskSettings
from afterword.trajectory import Trajectory

_NO_ROOM = Failure("its first prompt leaves no room within max_episode_tokens")


@dataclass
class _Game:
    """What has happened in one episode."""

    prompt: Text  # that it began with
    context: TurnContext  # of the next action
    actions: list[Trajectory] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # for people to read
    transcript: str = ""
    reward: float = 0.0
    is_done: bool = False  # by the environment's word, and not by a limit

    def act(self, action: Trajectory) -> None:
        self.actions.append(action)
        self.messages.append({"role": "assistant", "content": action.completion})
        self.transcript += action.completion

    def observe(self, context: TurnContext, observation: Text) -> None:
        self.context = context
        if context.added is None:
            self.transcript += f"\n[new context]\n{unmarked(context.text)}"
            self.messages.append(in_parts({"role": "new context", "content": context.text}))
            return
        self.transcript += unmarked(context.added)
        if isinstance(observation, str):
            observation = [{"role": "environment", "content": observation}]
        self.messages += observation


class EnvironmentWay(Way):
    """Between turns, an environment's `step` answers the reply, and pays."""

    def __init__(self, settings: TaskSettings, table: PromptTable, codec: Codec) -> None:
        episodes = settings.episodes
        self.in_lock_step = episodes.lock_step
        self._table, self._limits = table, Limits(episodes, codec)
        self._environments = self._adapter(episodes, table)
        self._renderer = Renderer(codec, settings.inputs.chat_template_kwargs)
        self._arguments = [table.reader.arguments(index) for index in range(len(table.rows))]

    def _adapter(self, episodes: EpisodeSettings, table: PromptTable) -> Environments:
        return Environments(episodes.env, table, episodes.env_timeout)

    def play(self, rollout: Rollout) -> Play:
        renderer, content = self._renderer, self._table.contents[rollout.row]
        chat = Chat([], self._arguments[rollout.row]) if isinstance(content, str) else content
        context = TurnContext(renderer, chat, renderer.prompt(content), rollout.request.prompt_ids)
        game = _Game(self._table.rows[rollout.row]["prompt"], context)
        try:
            failure = yield from self._turns(rollout, game)
        except UsageError as error:  # the template refuses what the environment gave
            failure = Failure(str(error).rstrip("."))
        empty = Trajectory(prompt_ids=game.context.ids, response_ids=())
        whole = joined(game.actions) if game.actions else empty
        whole = replace(
            whole,
            finish=whole.finish if game.is_done else "length",
            prompt=game.prompt,
            completion=game.transcript,
            messages=game.messages,
            reward=game.reward,
            reward_parts={self._environments.name: game.reward},
            notes={"turns": len(game.actions)},
        )
        return failed(whole, failure) if failure else whole

    def _turns(
        self, rollout: Rollout, game: _Game
    ) -> Generator[SampleRequest | UserCall, Any, Failure | None]:
        environments, limits = self._environments, self._limits
        made: list[object] = []
        rollout.closer = environments.close(made)
        # The seed leaves out the sample's own number, so that a group plays one game.
        seed = zlib.crc32(repr((rollout.request.seed[:-1], rollout.row)).encode())
        prompt = yield environments.reset(self._table.rows[rollout.row], seed, made)
        if isinstance(prompt, Failure):
            return prompt
        if prompt is not None:
            if limits.refuse(f"{environments.name}.reset", prompt):
                return _NO_ROOM
            game.context = game.context.replaced(prompt, "The prompt from reset")
            game.prompt = deepcopy(prompt)  # the environment may go on to change it
        if not limits.leave_room(game.context, rollout):
            return _NO_ROOM
        for turn in range(limits.turns):
            action = yield rollout.request.later(game.context.ids, turn)
            game.act(action)
            step = yield environments.step(made[0], action.completion)
            if isinstance(step, Failure):
                return step
            game.reward += step.reward
            game.is_done = step.done and not isinstance(step, Truncated)
            if step.done or turn + 1 == limits.turns:
                break
            context = self._next_context(game.context, action, step)
            if context is None or not limits.leave_room(context, rollout):
                break
            game.observe(context, step.observation)
        return None

    def _next_context(
        self, context: TurnContext, action: Trajectory, step: Step
    ) -> TurnContext | None:
        """Return the context after a step; None if no context could hold what the step gave."""
        shown = step.observation if step.context is None else step.context
        if self._limits.refuse(f"{self._environments.name}.step", shown):
            return None
        if step.context is not None:
            return context.replaced(step.context, "The context from step")
        ending = self._renderer.codec.ending(action.response_ids)
        return context.after(action.completion, ending, step.observation, action.response_ids)
