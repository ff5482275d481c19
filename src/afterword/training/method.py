"""The interface of a method: a source of trajectories, and a learner that makes losses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from afterword._support.processes import Processes
from afterword._support.stopwatch import Stopwatch
from afterword.model.policy import Policy
from afterword.rollouts.summary import Metrics
from afterword.trajectory import Trajectory

# `with update():` is one optimiser step, on the gradient of the backward passes made inside.
Update = Callable[[], AbstractContextManager[None]]


@dataclass
class Context:
    """The device, processes and model loader that a method is built with."""

    device: torch.device
    processes: Processes
    load_policy: Callable[[], Policy]  # slow: check files and functions first
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


@dataclass
class Batch:
    """One step's trajectories, with the metrics of their source."""

    trajectories: list[Trajectory]  # to learn from
    fresh: list[Trajectory]  # sampled in this step, to be logged
    metrics: Metrics


class Stateful:
    """An object with JSON state that checkpoints save and restore."""

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold besides tensors, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class Source(Stateful):
    """The part of a method that supplies each step's batch."""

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
        """Note a finished step; return the number of the stage that it ended, if any."""
        return None


class Learner(Stateful):
    """The part of a method that turns a batch into losses and updates."""

    heads: nn.Module = nn.Module()  # what trains beside the policy
    head_lr: float | None = None
    reference: Policy | None = None
    is_done = False  # it has nothing more to learn from this source

    def learn(self, trajectories: list[Trajectory], step: int, update: Update) -> Metrics:
        """Make any number of updates from a batch, and return the step's metrics."""
        raise NotImplementedError

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts back what `save_files` would write now."""
        return lambda: None

    def parts(self, lr: float) -> dict[str, tuple[nn.Module, float]]:
        """Return each module that trains beside the policy with its lr, by its weights' prefix."""
        return {"heads": (self.heads, lr if self.head_lr is None else self.head_lr)}

    def lrs(self) -> dict[str, float] | None:
        """Return the parts that train now, with their lrs; None if these never change."""
        return None

    def save_files(self, folder: Path) -> None:
        """Add to a checkpoint whatever has no fixed shape."""

    def load_files(self, folder: Path) -> None:
        pass

    def export(self, folder: Path) -> None:
        """Write what `eval` and `generate` need besides the model."""


@dataclass
class Method:
    """A training algorithm, built and ready for the loop."""

    policy: Policy
    source: Source
    learner: Learner
    evaluate: Callable[[], tuple[Metrics, list[Trajectory]] | None] | None
    resolved: dict[str, Any]  # the values that the method chose for settings left open
