"""The records that every reward shares: its input, and the reward itself."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from afterword.errors import UsageError


@dataclass(frozen=True)
class Completion:
    """One completion as rewards see it, with its row of the data."""

    row: dict[str, Any]  # `prompt`, and the data's other columns
    where: str  # the row, as an error message names it
    text: str
    answer: str  # the text without its thinking
    ids: tuple[int, ...]
    replies: tuple[str, ...]  # the model's own part of `text`, a turn each
    answers: tuple[str, ...]  # the replies without their thinking
    messages: Sequence[dict[str, Any]] = ()  # with tools or an agent: replies, calls and results
    is_cut_off: bool = False  # the token limit ended the last reply
    environment: object = None  # the instance from an `environment_factory` that it was played in
    has_pictures: bool = False  # the model was shown any


@dataclass(frozen=True)
class Failed:
    """What a reward gives where it could not do its work. None is a deliberate abstention."""

    reason: str


@dataclass(frozen=True)
class RewardBatch:
    """The completions that a reward scores in one call, with the run's progress."""

    completions: Sequence[Completion]
    step: int = 0  # steps trained so far
    steps: int = 0
    logged: dict[str, list[Any]] = field(default_factory=dict)  # by the reward, per completion
    epochs: float = 0.0  # passes over the training data in all of `steps`


@dataclass(frozen=True)
class Reward:
    """A named scoring function, with how it may be run."""

    name: str
    score: Callable[[RewardBatch], Any | Awaitable[Any]]  # a number, None or Failed, per completion
    per_completion: bool = False  # no score depends on another completion
    is_async: bool = False
    is_local: bool = False  # it never goes to a worker: it uses this process's models, or waits
    may_wait: bool = False  # for something outside this process, so a lag runs it in a thread
    is_blind: bool = False  # a model that reads the prompt, and would not see its pictures


class LocalFunction:
    """The base of a reward function that uses this process's models, so never runs in a worker."""


class RewardError(UsageError):
    """A built-in reward's failure, whose message already gives the cause and the cure."""
