"""The engine: sample, measure log-probs, add a gradient, update, save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from afterword.distributed.group import ProcessGroup
from afterword.engine.auto_lr import AutoLR
from afterword.engine.batch import BatchLoss, TrainBatch
from afterword.engine.optimizer import Optimizer
from afterword.engine.passes import Passes, Readout
from afterword.model.policy import Policy
from afterword.trajectory import Trajectory


def _nothing() -> None:
    pass


@dataclass
class Hooks:
    """What each `optim_step` calls, in this order."""

    last_backward: Callable[[], None] = _nothing  # adds any gradient that is still owed
    on_gradient: Callable[[], None] = _nothing  # it is whole, and not yet clipped
    on_update: Callable[[], None] = _nothing


@dataclass
class StepRecord:
    """What the updates of one step came to."""

    number: int
    norms: list[float] = field(default_factory=list)  # of each gradient, before clipping
    metrics: dict[str, float | None] = field(default_factory=dict)


class Engine:
    optimizer: Optimizer

    @classmethod
    def around(cls, policy: Policy, processes: ProcessGroup) -> Self:
        engine = cls.__new__(cls)
        engine._hold(policy, processes)
        return engine

    def _hold(self, policy: Policy, processes: ProcessGroup) -> None:
        self.policy, self.processes, self.hooks = policy, processes, Hooks()
        self.auto_lr: AutoLR | None = None
        self._passes = Passes(policy, processes)
        self._step: StepRecord | None = None

    def train_with(self, optimizer: Optimizer, steers: bool, updates_per_step: int = 1) -> None:
        self.optimizer = optimizer
        self.auto_lr = AutoLR(self._passes, optimizer, updates_per_step) if steers else None

    def measure(
        self,
        batch: TrainBatch,
        *readings: Readout,
        only: Sequence[int] | None = None,
        policy: Policy | None = None,
        together: int = 1,
    ) -> list[Tensor]:
        return self._passes.measure(batch, readings, only, policy, together)

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: BatchLoss[Any]) -> None:
        self._passes.backward(trajectories, loss)

    def optim_step(self) -> float:
        assert self._step
        self.hooks.last_backward()
        self.optimizer.complete_gradient()
        self.hooks.on_gradient()
        norm = (self.auto_lr or self.optimizer).step(self._step.number)
        self._step.norms.append(norm)
        self.hooks.on_update()
        return norm

    @contextmanager
    def step(self, trajectories: Sequence[Trajectory], is_fresh: bool) -> Iterator[StepRecord]:
        """Count the updates that are made inside as one step, on these trajectories.

        The schedule, the steering of the rate and the version of the weights all go by steps.
        """
        self._step = record = StepRecord(self.policy.version + 1)
        if self.auto_lr:
            self.auto_lr.begin(trajectories, is_fresh, record.number)
        try:
            yield record
        finally:
            self._step = None
        self.policy.version = record.number
        record.metrics = self.auto_lr.metrics if self.auto_lr else {}
