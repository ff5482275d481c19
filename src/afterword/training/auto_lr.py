"""`--lr auto`: steer the learning rate so that each update moves the policy by a set KL."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from afterword.model.policy import Policy
from afterword.rollouts.summary import Metrics
from afterword.training.default_lr import supervised_lr
from afterword.training.method import Batch, Stateful
from afterword.training.micro_batches import MicroBatcher
from afterword.training.optimizer import Optimizer
from afterword.trajectory import Trajectory

_STRIDE, _MOST_COMPLETIONS = 4, 16  # the KL is measured on every fourth completion, up to 16
_FIRST_TOLERANCE = 1.5  # the run's first update is resized until its KL is this near the target
_OVERSHOOT = 4.0  # a later one is resized if its KL is over this many times the target
_MOST_RESIZES, _LARGEST_RESIZE = 4, 30.0
_GAIN, _LARGEST_CHANGE = 0.5, 2.0  # of the lr from one step to the next; the gain is in logs
# Where the policy cannot move any further, as under LoRA once its logits reach their bound, no
# rate meets the target. So the rate stops at this multiple of supervised training's.
_CEILING = 5.0
# A smaller KL may be mostly rounding, so the lr is not lowered to reach one.
_RESOLUTION = {"fp32": 1e-9, "bf16": 2e-3}


class AutoLR(Stateful):
    """A wrapper of the optimiser's step that sets the policy's lr by a step's first update.

    Every process gets the same log-probs, and so the same lr.
    """

    def __init__(self, policy: Policy, optimizer: Optimizer) -> None:
        self.policy, self.optimizer, self.settings = policy, optimizer, optimizer.settings
        self.lr = optimizer.lrs["policy"]  # of the next step, before the schedule
        self.ceiling = _CEILING * supervised_lr(policy)
        self.is_calibrated = False
        self.sampler_agrees = False  # whether its log-probs can stand for the policy's
        self.metrics: Metrics = {}  # of the step under way
        self._batch: Batch | None = None  # until its first update is measured

    def begin(self, batch: Batch, step: int) -> None:
        """Start a step. Once the lr is calibrated, measuring every other one steers as well."""
        self.optimizer.lrs["policy"] = self.lr
        self._batch = batch if step % 2 or not self.is_calibrated else None
        self.metrics = {"update/kl": None, "update/target_kl": None, "update/resizes": 0}

    def step(self, step: int) -> float:
        """Make the optimiser's step, resize it if need be, and return the gradient's norm."""
        if (batch := self._batch) is None:
            return self.optimizer.step(step)
        scored = [x for x in batch.trajectories if x.reward is not None]
        probed = scored[:: max(_STRIDE, math.ceil(len(scored) / _MOST_COMPLETIONS))]
        batcher = MicroBatcher(probed, self.policy, self.optimizer.processes)
        before = self._before(batcher, bool(batch.fresh))
        self._batch = None
        norm = self.optimizer.step(step)
        if 0 < norm < math.inf:  # or there is nothing to steer by
            self._steer(batcher, before, self._target(scored, step), step)
        return norm

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("lr", "is_calibrated", "sampler_agrees")}

    def restore(self, state: dict[str, Any]) -> None:
        self.lr, self.is_calibrated = state["lr"], state["is_calibrated"]
        self.sampler_agrees = state["sampler_agrees"]

    def _before(self, batcher: MicroBatcher, is_fresh: bool) -> Tensor:
        """Return the log-probs before the update: the sampler's, once those are seen to agree."""
        if not is_fresh or any(x.version != self.policy.version for x in batcher.trajectories):
            return self._logprobs(batcher)
        sampled = batcher.table(lambda x: x.sampler_logprobs)[batcher.mask]
        if self.sampler_agrees:
            return sampled
        own = self._logprobs(batcher)
        self.sampler_agrees = _k2(sampled, own) < _RESOLUTION[self.settings.precision] / 2
        return own

    def _target(self, trajectories: list[Trajectory], step: int) -> float:
        """Return the KL to aim at. What an uncertain policy needs would ruin a confident one."""
        entropy = fmean(value for x in trajectories for value in x.sampler_entropies)
        settings, factor = self.settings, self.optimizer.lr_factor(step)
        return settings.step_kl * (entropy * factor) ** 2 / settings.updates_per_step

    def _steer(self, batcher: MicroBatcher, before: Tensor, target: float, step: int) -> None:
        """Resize the update just made if it is far off, and set the next step's lr.

        The KL goes as the square of the lr.
        """
        measurable = max(target, _RESOLUTION[self.settings.precision])
        kl = _k2(before, self._logprobs(batcher))
        while self._is_far(kl / measurable) and self.metrics["update/resizes"] < _MOST_RESIZES:
            self._scale(math.sqrt(measurable / kl), _LARGEST_RESIZE)
            self.optimizer.resize_last_step("policy", self.lr, step)
            self.metrics["update/resizes"] += 1
            kl = _k2(before, self._logprobs(batcher))
        if kl > 0:
            aim = min(max(kl, target), measurable)  # between the two, the lr stays
            self._scale(math.sqrt(aim / kl) ** _GAIN, _LARGEST_CHANGE)
            self.is_calibrated = True
        self.metrics |= {"update/kl": kl, "update/target_kl": measurable}

    def _is_far(self, ratio: float) -> bool:
        if self.is_calibrated:
            return ratio > _OVERSHOOT
        is_short = 0 < ratio < 1 / _FIRST_TOLERANCE and self.lr < self.ceiling
        return ratio > _FIRST_TOLERANCE or is_short

    def _scale(self, factor: float, limit: float) -> None:
        """Multiply the rate, by no more than `limit` either way, and keep it under the ceiling."""
        self.lr = min(self.lr * min(max(factor, 1 / limit), limit), self.ceiling)

    def _logprobs(self, batcher: MicroBatcher) -> Tensor:
        (table,) = batcher.measure(self.policy, range(len(batcher.trajectories)))
        return table[batcher.mask]


def _k2(before: Tensor, after: Tensor) -> float:
    """Estimate the KL per token between two policies from their log-probs of the same tokens."""
    kl = float(torch.square(after - before).mean()) / 2
    return math.inf if math.isnan(kl) else kl
