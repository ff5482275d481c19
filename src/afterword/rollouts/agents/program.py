"""What a rollout needs of an agent, whether it is a function or a command."""

from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol


class Outcome(NamedTuple):
    reward: float | None = None  # None leaves it to the run's rewards
    failure: str = ""  # follows the agent's name in a sentence
    has_crashed: bool = False  # it exited with an error, or raised one that is no outage


class Running(Protocol):
    future: Future[Any]  # is done when the agent has ended

    def outcome(self) -> Outcome:
        """Say how an agent that has ended did."""

    def stop(self) -> str:
        """End whatever is left of the agent, and return the end of its output."""


class Program(Protocol):
    name: str
    at_once: int  # the default of max_agents

    def start(self, base_url: str, api_key: str, row: dict[str, Any]) -> Running:
        """Begin one run of the agent, without waiting for it."""
