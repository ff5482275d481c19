"""What a rollout needs of an agent, whether it is a function or a command."""

from concurrent.futures import Future
from typing import Any, Protocol

from afterword.chat.messages import Json
from afterword.rollouts.episodes.failures import Failure


class Running(Protocol):
    future: Future[Any]  # is done when the agent has ended

    def outcome(self) -> float | Failure | None:
        """Return the reward of an agent that has ended. None leaves it to the run's rewards."""

    def stop(self) -> str:
        """End whatever is left of the agent, and return the end of its output."""


class Program(Protocol):
    name: str
    at_once: int  # the default of max_agents

    def start(self, base_url: str, api_key: str, row: Json) -> Running:
        """Begin one run of the agent, without waiting for it."""
