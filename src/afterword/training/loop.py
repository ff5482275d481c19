"""The one training loop. It owns steps, accumulation, evaluation, logs and checkpoints."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afterword import seeds
from afterword.errors import RunError, UsageError
from afterword.rollouts.summary import Metrics, mean, sample_line
from afterword.run_folder import RunFolder
from afterword.runs.callback import Callback, Run
from afterword.runs.checkpoints import Checkpoints
from afterword.settings.train import TrainSettings
from afterword.training.interrupts import Interrupts
from afterword.training.method import Batch, Context, Method
from afterword.training.optimizer import Optimizer

log = logging.getLogger(__name__)


_ALWAYS_LOGGED = ("reward/mean", "entropy", "tokens/sampled", "mismatch/max")


@dataclass
class Loop:
    settings: TrainSettings
    context: Context
    method: Method
    optimizer: Optimizer
    run: Run
    folder: RunFolder
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    updates: int = 0  # that reached the weights
    saved_step: int = 0

    def train(self, interrupts: Interrupts) -> None:
        settings, run = self.settings, self.run
        if run.step == 0:
            self._evaluate()
        run.stopping = run.stopping or self.method.source.is_done
        while run.step < settings.steps and not run.stopping:
            self._step(run.step + 1)
            run.stopping = self.context.processes.any(run.stopping)
            is_last = run.stopping or run.step == settings.steps
            if settings.checkpoint_every and (is_last or run.step % settings.checkpoint_every == 0):
                self.save()
            if interrupts.agreed(self.context.processes) and not is_last:
                self.save()
                interrupts.leave(run.step)
        if not self.updates:
            raise RunError(
                "No update was made: every completion was unscored or left out of the loss. "
                f"See {self.folder.path / 'samples.jsonl'}."
            )

    def _step(self, step: int) -> None:
        run, stopwatch = self.run, self.context.stopwatch
        seed_globals(self.settings.seed, step, self.context.processes.rank)
        stopwatch.read()
        with stopwatch("step"):
            batch = self._batch(step)
            run.step = step
            self._notify("on_batch", batch.rows)
            with stopwatch("update"):
                metrics = self._learn(batch, step)
            self.folder.append(
                "samples", ({"step": step} | sample_line(row) for row in batch.fresh)
            )
        self.method.policy.version = step
        metrics |= stopwatch.read()
        run.stopping = self.context.processes.any(run.stopping or self.method.learner.is_done)
        source, every = self.method.source, self.settings.eval_every
        is_last = step == self.settings.steps or run.stopping
        if is_last or source.ends_epoch or (every and step % every == 0):
            metrics |= self._evaluate()
        run.metrics = metrics
        self.folder.append("metrics", [metrics])
        self._notify("on_step", metrics)
        if stage := source.end_step(metrics):
            run.stopping = run.stopping or source.is_done
            self._notify("on_stage_end", stage)

    def _batch(self, step: int) -> Batch:
        try:
            return self.method.source.batch(step)
        except UsageError:
            # The reward failed, and the weights are still those of the step before: keep them.
            if self.context.processes.size == 1 and self.settings.checkpoint_every:
                self.save()
            raise

    def _learn(self, batch: Batch, step: int) -> Metrics:
        metrics = {"step": step, **dict.fromkeys(_ALWAYS_LOGGED), **batch.metrics}
        norms = []
        self.optimizer.rates = self.method.learner.rates() or self.optimizer.rates
        for update in self.method.learner.updates(batch.rows, step, metrics):
            with self.method.policy.fixed_weights():
                for loss in update:
                    loss.backward()
            self.optimizer.complete_gradient()
            self._notify("on_gradient")
            norms.append(self.optimizer.step(step))
            self._notify("on_update")
        finite = [norm for norm in norms if math.isfinite(norm)]
        if len(finite) < len(norms):
            log.warning("Step %d had a gradient that was not finite; it was not applied.", step)
        if not norms and step == 1:
            log.warning("Step 1 made no update: every completion was unscored or left out.")
        self.updates += len(finite)
        return metrics | {
            "grad_norm": mean(finite),
            "lr": next(iter(self.optimizer.rates.values())) * self.optimizer.lr_factor(step),
            "updates": len(finite),
        }

    def _evaluate(self) -> Metrics:
        with self.context.stopwatch("eval"):
            result = self.method.evaluate() if self.method.evaluate else None
        if result is None:
            return {}
        metrics, rows = result
        line = {"step": self.run.step, **metrics}
        self.run.evaluations.append(line)
        self.folder.append("evals", [line])
        self.folder.append("eval_samples", ({"step": self.run.step} | sample_line(r) for r in rows))
        self._notify("on_evaluation", line, rows)
        seconds = self.context.stopwatch.read()["time/eval"]
        return {f"eval/{name}": value for name, value in metrics.items()} | {"time/eval": seconds}

    def save(self) -> None:
        if self.saved_step == self.run.step:
            return
        state = {
            "step": self.run.step,
            "updates": self.updates,
            "failures": self.optimizer.failures,
            "digests": self.method.source.digests,
            "log_sizes": self.folder.synced_log_sizes(),
            "source": self.method.source.state(),
            "learner": self.method.learner.state(),
        }
        keep, learner = self.settings.keep_checkpoints, self.method.learner
        self.checkpoints.save(state, self._tensors(), learner.save_files, keep)
        self.saved_step = self.run.step

    def restore(self, state: dict[str, Any]) -> None:
        self.run.step = self.saved_step = self.method.policy.version = state["step"]
        self.updates, self.optimizer.failures = state["updates"], state["failures"]
        self.method.source.restore(state["source"])
        self.method.learner.restore(state["learner"])
        self.checkpoints.load(self._tensors(), self.method.learner.load_files)

    def _tensors(self) -> dict[str, Tensor]:
        tensors, learner = self.optimizer.tensors(), self.method.learner
        tensors |= {
            name: x.detach() for name, x in learner.heads.state_dict(prefix="heads.").items()
        }
        if learner.reference is not None:
            # What does not train is the same in the policy, and comes from the model's own files.
            for name, weight in learner.reference.named_parameters():
                if f"policy.{name}" in tensors:
                    tensors[f"reference.{name}"] = weight.detach()
        return tensors

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self.run, *arguments)


def seed_globals(seed: int, step: int, rank: int) -> None:
    """For new weights and for users' code, which then draws the same numbers after a resume."""
    number = int(np.random.SeedSequence((seed, seeds.GLOBALS, step, rank)).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
