"""Play episodes on an OpenEnv server, as many at once as it has room for."""

import asyncio
import json
import math
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from afterword.chat.codec import Codec
from afterword.chat.messages import Json
from afterword.data.prompts import PromptTable
from afterword.errors import UsageError
from afterword.rollouts.episodes.calls import UserCall
from afterword.rollouts.episodes.environment import Environments, Step
from afterword.rollouts.episodes.environment_way import EnvironmentWay
from afterword.rollouts.episodes.openenv_server import QUEUE_SECONDS, Server, ServerError, Session
from afterword.settings.episodes import EpisodeSettings
from afterword.settings.online import TaskSettings
from afterword.user_code import time_limit


class OpenEnvWay(EnvironmentWay):
    """Each episode is a session, which is closed as any environment is."""

    def __init__(self, settings: TaskSettings, table: PromptTable, codec: Codec) -> None:
        self._server = Server(settings.episodes.openenv_url or "", settings.episodes.env_timeout)
        try:
            self.at_once = time_limit.wait(time_limit.start(self._server.capacity()), math.inf)
        except (OSError, ServerError) as error:
            raise UsageError(
                f"The OpenEnv server at {self._server.url} gives no session: {error!r}"
            ) from None
        # An episode's place is free only once it is closed, and with a lag batches overlap.
        self._places = asyncio.Semaphore(self.at_once)
        super().__init__(settings, table, codec)
        # In lock step, those that have a session would wait for those that wait for one.
        self.in_lock_step = False

    def _adapter(self, episodes: EpisodeSettings, table: PromptTable) -> Environments:
        return _Sessions(partial(OpenEnv, self._server, self._places), table, episodes.env_timeout)


class _Sessions(Environments):
    def reset(self, row: Json, seed: int, made: list[Any]) -> UserCall:
        # The server's `reset` is given those of the columns that it names.
        columns = {name: value for name, value in row.items() if value is not None}
        call = super().reset({"prompt": row["prompt"], "columns": columns}, seed, made)
        return call._replace(seconds=QUEUE_SECONDS + 2 * call.seconds)


class OpenEnv:
    """A session as an environment of ours."""

    def __init__(self, server: Server, places: asyncio.Semaphore) -> None:
        self._server, self._places = server, places
        self._held = AsyncExitStack()
        self._session: Session | None = None

    async def reset(self, seed: int | None = None, columns: Json | None = None) -> tuple[str, Json]:
        await self._held.enter_async_context(self._places)
        self._session = await self._server.open()
        self._held.push_async_callback(self._session.close)
        asked = self._session.ask("reset", {"seed": seed} | (columns or {}))
        result = await asyncio.wait_for(asked, self._server.seconds)
        return observation_text(result["observation"]), {}

    async def step(self, reply: str) -> Step:
        assert self._session
        result = await self._session.ask("step", action_of(reply, self._server.action_schema))
        text = observation_text(result["observation"])
        return Step(text, result.get("reward") or 0.0, result.get("done", False))

    async def close(self) -> None:
        await self._held.aclose()


def action_of(reply: str, schema: Json) -> Json:
    """Make an action from a reply: the value of its only field, or else a JSON object."""
    fields = {k: x for k, x in schema.get("properties", {}).items() if k != "metadata"}
    names = list(fields) if len(fields) == 1 else schema.get("required", [])
    if len(names) == 1 and fields.get(names[0], {}).get("type") == "string":
        return {names[0]: reply}
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(reply, reply.index("{"))[0]
    if len(names) != 1:
        raise ValueError(f"the reply has no JSON object, with the fields {', '.join(fields)}")
    with suppress(ValueError, RecursionError):
        return {names[0]: json.loads(reply)}
    return {names[0]: reply.strip()}


def observation_text(observation: Json) -> str:
    """Write an observation for the model: its only field if that is text, or else as JSON."""
    shown = {k: x for k, x in observation.items() if k != "metadata" and x not in (None, "")}
    values = list(shown.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(shown, ensure_ascii=False) if shown else ""
