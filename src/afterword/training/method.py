"""What a method gives the loop: a source of trajectories, and a learner that makes losses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from afterword.policy.policy import Policy
from afterword.processes import Processes
from afterword.rollouts.summary import Metrics
from afterword.stopwatch import Stopwatch
from afterword.trajectory import Trajectory

Update = Iterable[Tensor]  # the losses of one optimiser step's micro-batches, which add up


@dataclass
class Context:
    """What a method is built with."""

    device: torch.device
    processes: Processes
    load_policy: Callable[[], Policy]  # slow: check files and functions first
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


@dataclass
class Batch:
    rows: list[Trajectory]  # to learn from
    fresh: list[Trajectory]  # sampled in this step, to be logged
    metrics: Metrics


class Stateful:
    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold besides tensors, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class Source(Stateful):
    description: str  # one line for the user
    digests: dict[str, str]  # of the data, by setting; a resume refuses others

    def batch(self, step: int) -> Batch:
        raise NotImplementedError


class Learner(Stateful):
    heads: nn.Module = nn.Module()  # what trains beside the policy
    head_lr: float | None = None
    reference: Policy | None = None
    is_done = False  # it has nothing more to learn from this source

    def updates(self, rows: list[Trajectory], step: int, metrics: Metrics) -> Iterator[Update]:
        """The weights change between one update and the next. Adds to `metrics` by the end."""
        raise NotImplementedError

    def save_files(self, folder: Path) -> None:
        """Add to a checkpoint whatever has no fixed shape."""

    def load_files(self, folder: Path) -> None:
        pass

    def export(self, folder: Path) -> None:
        """Write what `eval` and `generate` need besides the model."""


@dataclass
class Method:
    policy: Policy
    source: Source
    learner: Learner
    evaluate: Callable[[], tuple[Metrics, list[Trajectory]]] | None
    resolved: dict[str, Any]  # the values that the method chose for settings left open
