"""`--lr auto`: steer the learning rate so that each update moves the policy by a set KL."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from afterword.engine.batch import TrainBatch
from afterword.engine.default_lr import supervised_lr
from afterword.engine.optimizer import Optimizer
from afterword.engine.passes import Passes
from afterword.trajectory import Trajectory

_STRIDE, _MOST_COMPLETIONS = 4, 16  # the KL is measured on every fourth completion, up to 16
_FIRST_TOLERANCE = 1.5  # the run's first update is resized until its KL is this near the target
_OVERSHOOT = 4.0  # a later one is resized if its KL is over this many times the target
_MOST_RESIZES, _LARGEST_RESIZE = 4, 30.0
_GAIN, _LARGEST_CHANGE = 0.5, 2.0  # of the lr from one step to the next; the gain is in logs
# Where the policy cannot move any further, as under LoRA once its logits reach their bound, no
# rate meets the target. So the rate stops at this multiple of supervised training's.
_CEILING = 5.0
# Where most tokens are certain, the mean entropy says little of those that decide the reward, and
# a target that followed it down would stop the run.
_LEAST_ENTROPY = 0.45
# A smaller KL may be mostly rounding, so the lr is not lowered to reach one.
_FLOAT32_RESOLUTION, _BFLOAT16_RESOLUTION = 1e-9, 2e-3


class AutoLR:
    """A wrapper of the optimiser's step that sets the policy's lr by a step's first update.

    Every process gets the same log-probs, and so the same lr.
    """

    def __init__(self, passes: Passes, optimizer: Optimizer, updates_per_step: int) -> None:
        self.passes, self.optimizer, self.updates_per_step = passes, optimizer, updates_per_step
        is_narrow = passes.policy.dtype == torch.bfloat16
        self.resolution = _BFLOAT16_RESOLUTION if is_narrow else _FLOAT32_RESOLUTION
        self.lr = optimizer.lrs["policy"]  # of the next step, before the schedule
        self.ceiling = _CEILING * supervised_lr(passes.policy)
        self.is_calibrated = False
        self.sampler_agrees = False  # whether its log-probs can stand for the policy's
        self.metrics: dict[str, Any] = {}  # of the step under way
        self._unmeasured: Sequence[Trajectory] = ()  # its samples, until its first update
        self._is_fresh = False

    def begin(self, samples: Sequence[Trajectory], is_fresh: bool, step: int) -> None:
        """Start a step. Once the lr is calibrated, measuring every other one steers as well.

        Samples are fresh unless they come from a store.
        """
        self.optimizer.lrs["policy"] = self.lr
        self._unmeasured = samples if step % 2 or not self.is_calibrated else ()
        self._is_fresh = is_fresh
        self.metrics = {"update/kl": None, "update/target_kl": None, "update/resizes": 0}

    def step(self, step: int) -> float:
        """Make the optimiser's step, resize it if need be, and return the gradient's norm."""
        samples, self._unmeasured = self._unmeasured, ()
        if not samples:
            return self.optimizer.step(step)
        stride = max(_STRIDE, math.ceil(len(samples) / _MOST_COMPLETIONS))
        batch = TrainBatch(samples[::stride], self.passes.policy)
        before = self._before(batch)
        norm = self.optimizer.step(step)
        if 0 < norm < math.inf:  # or there is nothing to steer by
            self._steer(batch, before, self._target(samples, step), step)
        return norm

    def state(self) -> dict[str, Any]:
        agrees = self.sampler_agrees
        return {"lr": self.lr, "is_calibrated": self.is_calibrated, "sampler_agrees": agrees}

    def restore(self, state: dict[str, Any]) -> None:
        self.lr, self.is_calibrated = state["lr"], state["is_calibrated"]
        self.sampler_agrees = state["sampler_agrees"]

    def _before(self, batch: TrainBatch) -> Tensor:
        """Return the log-probs before the update: the sampler's, once those are seen to agree."""
        version = self.passes.policy.version
        if not self._is_fresh or any(x.version != version for x in batch.trajectories):
            return self._logprobs(batch)
        sampled = batch.table(lambda x: x.sampler_logprobs)[batch.mask]
        if self.sampler_agrees:
            return sampled
        own = self._logprobs(batch)
        self.sampler_agrees = _k2(sampled, own) < self.resolution / 2
        return own

    def _target(self, trajectories: Sequence[Trajectory], step: int) -> float:
        """Return the KL to aim at. What an uncertain policy needs would ruin a confident one."""
        entropy = fmean(value for x in trajectories for value in x.sampler_entropies)
        step_kl, factor = self.optimizer.settings.step_kl, self.optimizer.lr_factor(step)
        return step_kl * (max(entropy, _LEAST_ENTROPY) * factor) ** 2 / self.updates_per_step

    def _steer(self, batch: TrainBatch, before: Tensor, target: float, step: int) -> None:
        """Resize the update just made if it is far off, and set the next step's lr.

        The KL goes as the square of the lr.
        """
        measurable = max(target, self.resolution)
        kl = _k2(before, self._logprobs(batch))
        while self._is_far(kl / measurable) and self.metrics["update/resizes"] < _MOST_RESIZES:
            self._scale(math.sqrt(measurable / kl), _LARGEST_RESIZE)
            self.optimizer.resize_last_step("policy", self.lr, step)
            self.metrics["update/resizes"] += 1
            kl = _k2(before, self._logprobs(batch))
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

    def _logprobs(self, batch: TrainBatch) -> Tensor:
        (table,) = self.passes.measure(batch)
        return table[batch.mask]


def _k2(before: Tensor, after: Tensor) -> float:
    """Estimate the KL per token between two policies from their log-probs of the same tokens."""
    kl = float(torch.square(after - before).mean()) / 2
    return math.inf if math.isnan(kl) else kl
