"""A run's state after its last finished step, so that a later step can be undone."""

import copy
from typing import Any

import torch
from torch import Tensor

from afterword.engine.optimizer import Optimizer, local
from afterword.rollouts.summary import Metrics
from afterword.training.method import Method

MOST_BYTES = 2**29  # of weights and Adam's state that are worth a copy at every step


class Snapshot:
    """The state of a run after a finished step, to which it can be rolled back and saved.

    `unevaluated` holds the step's metrics while its evaluation and logging are still to do.
    """

    def __init__(
        self, method: Method, optimizer: Optimizer, counts: dict[str, Any], unevaluated: Metrics
    ) -> None:
        self.method, self.optimizer, self.step = method, optimizer, counts["step"]
        state = {
            "failures": optimizer.failures,
            "source": method.source.state(),
            "learner": method.learner.state(),
            "unevaluated": unevaluated,
        }
        self.state: dict[str, Any] = copy.deepcopy(counts | state)
        self._applied = optimizer.applied
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._restore_learner = method.learner.snapshot()

    @property
    def is_recoverable(self) -> bool:
        return self._applied == self.optimizer.applied or bool(self._copies)

    @torch.no_grad()
    def copy_weights(self) -> None:
        """Copy the weights and Adam's state for `roll_back`, if they are small enough.

        Call before a step of several updates, which can fail with only some of them applied.
        """
        tensors = [local(tensor) for tensor in self.optimizer.tensors().values()]
        if sum(tensor.nbytes for tensor in tensors) <= MOST_BYTES:
            self._copies = [(tensor, tensor.clone()) for tensor in tensors]

    @torch.no_grad()
    def roll_back(self) -> None:
        """Put back what a checkpoint holds besides `state`: the tensors and the learner's files."""
        for tensor, earlier in self._copies:
            tensor.copy_(earlier)
        for policy in filter(None, (self.method.policy, self.method.learner.reference)):
            if policy.shards:
                policy.shards.release()
        self._restore_learner()
