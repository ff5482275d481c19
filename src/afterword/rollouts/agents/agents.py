"""Run an agent once for each rollout, each under a key of its own."""

import asyncio
import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from afterword._support.secrets import without_known
from afterword.chat.codec import Codec
from afterword.chat.renderer import Renderer
from afterword.data.table import Table
from afterword.endpoint import check_installed
from afterword.endpoint.calls import Call, Refusal
from afterword.rewards.workers import close_with_workers
from afterword.rollouts.agents.command import Command
from afterword.rollouts.agents.function import FunctionProgram
from afterword.rollouts.agents.handler import RequestHandler
from afterword.rollouts.agents.program import Outcome, Program, Running
from afterword.rollouts.agents.session import Session
from afterword.rollouts.episodes.failures import warn_of_failures
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.settings.online import TaskSettings
from afterword.trajectory import Trajectory
from afterword.user_code.containment import contained
from afterword.user_code.signals import Termination
from afterword.user_code.time_limit import report_unstopped


class _Rollout(NamedTuple):
    row: int
    key: str
    session: Session
    agent: Running


class Agents:
    """The rollouts of a table's rows by an agent, and the endpoint that it calls."""

    def __init__(self, settings: TaskSettings, table: Table, codec: Codec) -> None:
        check_installed()
        from afterword.endpoint.server import Endpoint

        self.settings, self.table = settings, table
        command = settings.episodes.agent_command
        self.program: Program = (
            Command(command) if command else FunctionProgram(settings.episodes.agent, table)
        )
        renderer = Renderer(codec, settings.inputs.chat_template_kwargs)
        self.answerer = RequestHandler(
            renderer, settings.episodes.max_episode_tokens, settings.inputs.system_prompt
        )
        self.endpoint = Endpoint(
            settings.policy.model if isinstance(settings.policy.model, str) else "model"
        )
        close_with_workers(self.endpoint.close)

    def play(
        self,
        sampler: Sampler,
        sampling: SamplingParams,
        requests: Sequence[SampleRequest],
        indices: Sequence[int],
    ) -> list[Trajectory]:
        """Run the agent for each request and table row. One that failed has no reward."""
        waiting = deque(enumerate(zip(requests, indices, strict=True)))
        running: dict[int, _Rollout] = {}
        ended: dict[int, Trajectory] = {}
        at_once = self.settings.episodes.max_agents or self.program.at_once
        seconds = self.settings.episodes.agent_timeout
        termination = Termination()
        with sampler.serving(), contained(), termination.raised():
            try:
                while waiting or running:
                    while waiting and len(running) < at_once:
                        place, (request, row) = waiting.popleft()
                        with termination.deferred():  # or it could start, and not be listed
                            running[place] = self._begin(sampler, sampling, request, row)
                    idle = max(rollout.session.idle_seconds for rollout in running.values())
                    sampler.wait([x.agent.future for x in running.values()], seconds - idle)
                    for place, rollout in list(running.items()):
                        if rollout.agent.future.done() or rollout.session.idle_seconds >= seconds:
                            ended[place] = self._end(rollout)
                            del running[place]
            finally:
                with termination.deferred():
                    for rollout in running.values():
                        self._end(rollout)
        trajectories = [ended[place] for place in range(len(requests))]
        warn_of_failures(trajectories, requests)
        report_unstopped()
        return trajectories

    def _begin(
        self, sampler: Sampler, sampling: SamplingParams, request: SampleRequest, row: int
    ) -> _Rollout:
        session = Session(
            self.answerer, sampler, sampling, request, self.settings.episodes.max_turns
        )
        key = f"sk-{secrets.token_hex(16)}"
        self.endpoint.admit(key, session.answer)
        agent = self.program.start(self.endpoint.url, key, self.table.rows[row])
        return _Rollout(row, key, session, agent)

    def _end(self, rollout: _Rollout) -> Trajectory:
        name, agent = self.program.name, rollout.agent
        outcome = agent.outcome() if agent.future.done() else self._late(rollout.session)
        reward, failure = outcome.reward, outcome.failure
        self.endpoint.admit(rollout.key, _turn_away)
        agent.future.add_done_callback(lambda _: self.endpoint.expire(rollout.key))
        trajectory, output = rollout.session.end(), agent.stop()
        # The chat is stored, and an agent's tool may have put a key in it.
        trajectory.prompt = without_known(trajectory.prompt)
        trajectory.messages = without_known(trajectory.messages)
        if not failure and not trajectory.turns:
            failure = "never had a reply from the model"
        if not failure and reward is None and not self.settings.rewards.reward:
            failure = "gave no reward, and the run has no other"
        if not failure:
            parts: dict[str, float | None] = {} if reward is None else {name: reward}
            return replace(trajectory, reward=reward, reward_parts=parts)
        notes: dict[str, Any] = {"failure": f"{name} {failure}"}
        if output:
            notes["output"] = output
        if outcome.has_crashed and trajectory.turns:
            notes["crashed"] = True
        prompt = trajectory.prompt or self.table.rows[rollout.row]["prompt"]
        return replace(trajectory, prompt=prompt, notes=trajectory.notes | notes)

    def _late(self, session: Session) -> Outcome:
        limit = f"{self.settings.episodes.agent_timeout:g} seconds (agent_timeout)"
        if session.refusal:
            refused = f'was refused ("{session.refusal}")'
            return Outcome(failure=f"{refused}, and did not end within {limit} of its last reply")
        return Outcome(failure=f"neither made a valid call nor ended in {limit}")


async def _turn_away(call: Call) -> NoReturn:
    """Refuse an agent that could not be stopped, slowly, so that its retries cost little."""
    await asyncio.sleep(0.5)
    raise Refusal("The API key has expired: its rollout has ended.", "invalid_api_key", 401)
