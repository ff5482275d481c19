"""Play episodes in TRL's environments: `reset`, then methods as tools, then `get_reward`."""

from dataclasses import replace
from functools import partial
from typing import Any

from afterword.chat.codec import Codec
from afterword.chat.messages import Chat, Json, Message
from afterword.chat.pictures.parts import in_parts, opened
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rollouts.episodes.calls import UserCall
from afterword.rollouts.episodes.factory import (
    Factory,
    checked_observation,
    checked_reward,
    text_of,
)
from afterword.rollouts.episodes.failures import Failure, failed
from afterword.rollouts.episodes.tool_caller import Functions
from afterword.rollouts.episodes.tools import ToolWay
from afterword.rollouts.episodes.way import Play, Rollout
from afterword.settings.online import TaskSettings
from afterword.trajectory import Lease, Trajectory
from afterword.user_code.containment import copied

_NO_ROOM = Failure("its first prompt leaves no room within max_episode_tokens")


class FactoryWay(ToolWay):
    """Each episode borrows an instance, and keeps it until its rewards have been computed."""

    def __init__(self, settings: TaskSettings, table: PromptTable, codec: Codec) -> None:
        super().__init__(settings, table, codec)
        self.in_lock_step = settings.episodes.lock_step
        source = settings.episodes.environment_factory
        is_routed = isinstance(source, dict)
        sources = source if is_routed else {None: source}
        factories = {name: Factory(x, self._functions) for name, x in sources.items()}
        if not settings.rewards.reward and not any(x.pays for x in factories.values()):
            raise UsageError("reward is missing: give --reward, or the environment a get_reward.")
        self._factories: list[Factory] = []
        self._columns: list[Json] = []  # for each row's `reset`
        for index, row in enumerate(table.rows):
            columns = dict(row if table.has_prompts else table.source.rows[index])
            name = columns.pop("environment", None) if is_routed else None
            if not isinstance(name, str | None) or name not in factories:
                raise UsageError(
                    f"{table.where(index)} has the environment {name!r:.40}. Its column "
                    f"`environment` must be one of: {', '.join(map(str, factories))}."
                )
            factory = factories[name]
            factory.reset.check(list(columns), f"{factory.name}.reset", table.name)
            self._factories.append(factory)
            self._columns.append(factory.reset.select(columns))

    def play(self, rollout: Rollout) -> Play:
        factory, taken = self._factories[rollout.row], []
        call = partial(UserCall, factory.name, self._seconds)

        def begin() -> object:
            taken.append(factory.take())
            return taken[0].reset(**copied(opened(self._columns[rollout.row])))

        chat = self._chats[rollout.row]
        unbegun = Trajectory(
            prompt_ids=(), response_ids=(), prompt=list(map(in_parts, chat.messages))
        )
        observation = yield call(begin, checked_observation)
        if isinstance(observation, Failure):
            return failed(unbegun, observation)
        if self._limits.refuse(f"{factory.name}.reset", observation["content"]):
            return failed(unbegun, _NO_ROOM)
        instance: Any = taken[0]
        chat = _begun(chat, observation, factory.schemas)
        try:
            whole = yield from self._turns(rollout, chat, factory.functions(instance))
        except UsageError as error:  # the template refuses the prompt
            return failed(unbegun, Failure(str(error).rstrip(".")))
        if "failure" in whole.notes:
            return whole
        if factory.pays:
            reward = yield call(instance.get_reward, checked_reward)
            if isinstance(reward, Failure):
                return failed(whole, reward)
            whole.reward, whole.reward_parts = reward, {factory.name: reward}
        # A method that timed out may still be running, so that instance is not used again.
        is_sound = not any(x.get("content") == self._worded(None) for x in whole.messages)
        whole.environment = Lease(instance, factory.give_back if is_sound else lambda _: None)
        return whole

    def _read_chats(self, settings: TaskSettings, table: PromptTable) -> list[Chat]:
        if table.has_prompts:
            return super()._read_chats(settings, table)
        messages = [{"role": "user", "content": ""}]
        if settings.inputs.system_prompt:
            messages.insert(0, {"role": "system", "content": settings.inputs.system_prompt})
        return [Chat(messages, settings.inputs.chat_template_kwargs or {})] * len(table.rows)

    def _call(self, functions: Functions, name: str, arguments: Json) -> UserCall:
        return super()._call(functions, name, arguments)._replace(tool="")  # on one thread

    def _as_text(self, result: object) -> str:
        return super()._as_text(text_of(result) or str(result))

    def _worded(self, error: BaseException | None) -> str:
        return str({"error": "the tool timed out." if error is None else str(error)})


def _begun(chat: Chat, observation: Message, schemas: list[Json]) -> Chat:
    """Append `reset`'s text to the last message, and offer the tools."""
    *earlier, last = chat.messages
    pictures = [*last.get("pictures", ()), *observation.get("pictures", ())]
    last = last | {"content": last.get("content", "") + observation["content"]}
    last |= {"pictures": pictures} if pictures else {}
    arguments = chat.arguments | ({"tools": schemas} if schemas else {})
    return replace(chat, messages=[*earlier, last], arguments=arguments)
