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

    @property
    def ends_epoch(self) -> bool:
        """Whether the latest batch should be followed by an evaluation, whatever its step."""
        return False

    @property
    def is_done(self) -> bool:
        return False

    def end_step(self, metrics: Metrics) -> int | None:
        """Returns the number of the stage that this step has ended, if it has."""
        return None


class Learner(Stateful):
    heads: nn.Module = nn.Module()  # what trains beside the policy
    head_lr: float | None = None
    reference: Policy | None = None
    is_done = False  # it has nothing more to learn from this source

    def updates(self, rows: list[Trajectory], step: int, metrics: Metrics) -> Iterator[Update]:
        """The weights change between one update and the next. Adds to `metrics` by the end."""
        raise NotImplementedError

    def parts(self, lr: float) -> dict[str, tuple[nn.Module, float]]:
        """What trains beside the policy, by the prefix of its weights' names, with its rate."""
        return {"heads": (self.heads, lr if self.head_lr is None else self.head_lr)}

    def rates(self) -> dict[str, float] | None:
        """Where they change during a run: the parts that train now, and their rates."""
        return None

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
    evaluate: Callable[[], tuple[Metrics, list[Trajectory]] | None] | None
    resolved: dict[str, Any]  # the values that the method chose for settings left open
