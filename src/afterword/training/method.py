"""The interface of a method: a source of trajectories, and a learner that makes losses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from afterword._support.stopwatch import Stopwatch
from afterword.distributed.group import ProcessGroup
from afterword.engine.engine import Engine
from afterword.model.policy import Policy
from afterword.rollouts.summary import Metrics
from afterword.trajectory import Trajectory


def _no_other_model(source: object) -> Policy:
    raise NotImplementedError("Only a training run loads models besides its policy.")


@dataclass
class Context:
    """The device, processes and model loader that a method is built with."""

    device: torch.device
    processes: ProcessGroup
    load: Callable[..., Policy]  # takes any changes to the model's settings
    load_frozen: Callable[[object], Policy] = _no_other_model  # such as a teacher, by name or live
    stopwatch: Stopwatch = field(init=False)
    _engine: Engine | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch(self.device)

    @property
    def engine(self) -> Engine:
        assert self._engine, "call load_policy first"
        return self._engine

    def load_policy(self, **changes: object) -> Policy:
        """Load the model into the engine. That is slow, so check files and functions first."""
        self._engine = Engine.around(self.load(**changes), self.processes)
        return self._engine.policy

    @property
    def is_dry_run(self) -> bool:
        """Whether models are on the meta device: they have shapes, and cannot compute."""
        return self.device.type == "meta"

    def new_weights(self) -> AbstractContextManager[Any]:
        """Return the context in which to make a large head, so that a dry run allocates none."""
        return self.device if self.is_dry_run else nullcontext()


@dataclass(frozen=True)
class Workload:
    """The sizes of a source's batches, from which memory is planned."""

    lengths: Sequence[int]  # of each row of the data, in tokens: a prompt, or a written sample
    rows: int  # in a step
    group_size: int = 1  # completions that are sampled for each
    new_tokens: int = 0  # the most that sampling adds to a row
    actions: Sequence[int] = ()  # of each written row, the tokens that get logits; by default all
    rounds: int = 1  # steps whose rows this process may sample at one time; 0 if a server does
    has_turns: bool = False  # so that what the model will read is not all known


@dataclass
class StepBatch:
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

    steps: int  # the length of the run
    description: str  # one line for the user
    digests: dict[str, str]  # of the data, by setting; a resume refuses others
    workload: Workload | None = None
    held_out_workload: Workload | None = None  # of one round of an evaluation
    models: Sequence[nn.Module] = ()  # that it holds besides the policy, such as reward models

    def batch(self, step: int) -> StepBatch:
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

    def close(self) -> None:
        """End whatever it does in the background. The run is over, and saved."""


class Learner(Stateful):
    """The part of a method that turns a batch into losses and updates."""

    heads: nn.Module = nn.Module()  # what trains beside the policy
    head_lr: float | None = None
    reference: Policy | None = None
    models: Sequence[nn.Module] = ()  # that it holds besides those, such as a teacher
    held_bytes = 0  # that it keeps outside any module, such as a copy of the output head
    is_done = False  # it has nothing more to learn from this source

    def learn(self, trajectories: list[Trajectory], step: int) -> Metrics:
        """Call the engine's `forward_backward` and `optim_step`, once or more. Return metrics."""
        raise NotImplementedError

    def extra_bytes(self, actions: int) -> int:
        """Estimate what else it holds in a pass of so many actions, such as logits of its own.

        The plan counts the modules above, the policy's activations and its chunked head.
        """
        return 0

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
