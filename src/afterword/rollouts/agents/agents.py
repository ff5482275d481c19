"""Run an agent once for each rollout, each under a key of its own."""

import asyncio
import secrets
from dataclasses import replace
from typing import NoReturn

from afterword._support.secrets import without_known
from afterword.chat.codec import Codec
from afterword.chat.pictures.parts import as_data_urls
from afterword.chat.renderer import Renderer
from afterword.data.table import Table
from afterword.endpoint import check_installed
from afterword.endpoint.calls import Call, Refusal
from afterword.rewards.workers import close_with_workers
from afterword.rollouts.agents.command import Command
from afterword.rollouts.agents.function import FunctionProgram
from afterword.rollouts.agents.handler import RequestHandler
from afterword.rollouts.agents.program import Program
from afterword.rollouts.agents.session import Session
from afterword.rollouts.episodes.calls import Waiting
from afterword.rollouts.episodes.failures import Failure, failed
from afterword.rollouts.episodes.way import Play, Rollout, Way
from afterword.settings.online import TaskSettings


class AgentWay(Way):
    """A user's agent does all that happens between turns, and asks for each at an endpoint."""

    def __init__(self, settings: TaskSettings, table: Table, codec: Codec) -> None:
        check_installed()
        from afterword.endpoint.server import Endpoint

        self._settings, self._table = settings.episodes, table
        self._needs_reward = not settings.rewards.reward
        command = settings.episodes.agent_command
        self._program: Program = (
            Command(command) if command else FunctionProgram(settings.episodes.agent, table)
        )
        self.at_once = settings.episodes.max_agents or self._program.at_once
        renderer = Renderer(codec, settings.inputs.chat_template_kwargs)
        self._handler = RequestHandler(
            renderer, settings.episodes.max_episode_tokens, settings.inputs.system_prompt
        )
        model = settings.policy.model
        self._endpoint = Endpoint(model if isinstance(model, str) else "model")
        close_with_workers(self._endpoint.close)

    def play(self, rollout: Rollout) -> Play:
        name, row = self._program.name, self._table.rows[rollout.row]
        session = Session(self._handler, rollout, self._settings.max_turns)
        key = f"sk-{secrets.token_hex(16)}"
        self._endpoint.admit(key, session.answer)
        agent = self._program.start(self._endpoint.url, key, as_data_urls(row))
        try:
            yield Waiting(agent.future, lambda: self._settings.agent_timeout - session.idle_seconds)
            outcome = agent.outcome() if agent.future.done() else self._late(session)
        finally:
            try:
                self._endpoint.admit(key, _turn_away)
                agent.future.add_done_callback(lambda _: self._endpoint.expire(key))
                trajectory = session.end()
            finally:  # even if a signal comes meanwhile
                output = agent.stop()
        # The chat is stored, and an agent's tool may have put a key in it.
        trajectory.prompt = without_known(trajectory.prompt)
        trajectory.messages = without_known(trajectory.messages)
        if isinstance(outcome, Failure):
            failure = outcome
        elif not trajectory.turns:
            failure = Failure(f"{name} never had a reply from the model")
        elif outcome is not None:
            return replace(trajectory, reward=outcome, reward_parts={name: outcome})
        elif self._needs_reward:
            failure = Failure(f"{name} gave no reward, and the run has no other")
        else:
            return trajectory
        trajectory.prompt = trajectory.prompt or row["prompt"]
        return failed(trajectory, failure, output)

    def _late(self, session: Session) -> Failure:
        name = self._program.name
        limit = f"{self._settings.agent_timeout:g} seconds (agent_timeout)"
        if session.refusal:
            refused = f'{name} was refused ("{session.refusal}")'
            return Failure(f"{refused}, and did not end within {limit} of its last reply")
        return Failure(f"{name} neither made a valid call nor ended in {limit}")


async def _turn_away(call: Call) -> NoReturn:
    """Refuse an agent that could not be stopped, slowly, so that its retries cost little."""
    await asyncio.sleep(0.5)
    raise Refusal("The API key has expired: its rollout has ended.", "invalid_api_key", 401)
