"""The one training loop. It owns steps, accumulation, evaluation, logs and checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from afterword._support.generators import seed_globals
from afterword.rollouts.sample_log import logged_samples
from afterword.rollouts.summary import Metrics, mean
from afterword.runs.callback import Callback, Run
from afterword.runs.checkpoints import Checkpoints
from afterword.runs.folder import RunFolder
from afterword.settings.training import TrainSettings
from afterword.training.best import Best
from afterword.training.interrupts import Interrupts
from afterword.training.method import Context, Method, StepBatch
from afterword.training.snapshot import Snapshot
from afterword.training.stall_monitor import StallMonitor

_ALWAYS_LOGGED = ("reward/mean", "entropy", "tokens/sampled", "mismatch/max")
_BEFORE_UPDATE = ("on_batch", "on_gradient")


@dataclass
class Loop:
    """The training loop of one run, with all that it reads and writes."""

    settings: TrainSettings
    context: Context
    method: Method
    run: Run
    folder: RunFolder
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    model_identity: dict[str, Any]
    monitor: StallMonitor = field(default_factory=StallMonitor)
    updates: int = 0  # that reached the weights
    saved_step: int = 0
    logged_step: int = 0
    has_exported: bool = False  # or has tried to
    callback_error: BaseException | None = None

    def __post_init__(self) -> None:
        settings = self.settings
        self.best = Best(settings.held_out_score if settings.run.keep_best else None, self.folder)
        self.engine = self.context.engine
        self.optimizer, self.auto_lr = self.engine.optimizer, self.engine.auto_lr
        self.engine.hooks.on_gradient = partial(self._notify, "on_gradient")
        self.engine.hooks.on_update = partial(self._notify, "on_update")
        self._take_snapshot()

    def train(self, interrupts: Interrupts) -> None:
        """Take steps until the last one, a requested stop or a signal."""
        run, processes, stopwatch = self.run, self.context.processes, self.context.stopwatch
        self._catch_up()
        while run.step < self.settings.run.steps and not run.stopping:
            step = run.step + 1
            seed_globals(self.settings.policy.seed, self.context.device, step, processes.rank)
            stopwatch.read()
            with stopwatch("step"):
                batch = self._sample_and_score(step)
                with stopwatch("update"):
                    metrics = self._learn(batch, step)
            metrics |= stopwatch.read()
            self._take_snapshot(unevaluated=metrics)
            self.folder.append("samples", logged_samples(step, batch.fresh))
            self._evaluate_and_log(metrics)

            self._raise_callback_error()
            run.stopping = processes.any(run.stopping)
            is_last = run.stopping or step == self.settings.run.steps
            if self._is_checkpoint_due(is_last):
                self.save()
            if interrupts.agreed(processes) and not is_last:
                raise interrupts.exception()
            self.monitor.check_step()
        self.monitor.check_end(self.updates)

    def _catch_up(self) -> None:
        """Make the evaluation that is owed: a new run's first, or one that a stop cut short."""
        run, unevaluated = self.run, self.snapshot.state["unevaluated"]
        if run.step == 0:
            self._evaluate()
        elif unevaluated:
            self._evaluate_and_log(dict(unevaluated))
        run.best = self.best.link()
        self._raise_callback_error()
        run.stopping = self.context.processes.any(run.stopping or self.method.source.is_done)

    def _is_checkpoint_due(self, is_last: bool) -> bool:
        step, every = self.run.step, self.settings.run.checkpoint_every
        if self.settings.run.keep_best and (is_last or step == self.best.step):
            return True  # the last too, or a resume would go back to the best
        return bool(every) and (is_last or step % every == 0)

    def _sample_and_score(self, step: int) -> StepBatch:
        batch = self.method.source.batch(step)
        self.run.step, self.run.batch_metrics = step, batch.metrics
        self._notify("on_batch", batch.trajectories)
        return batch

    def _learn(self, batch: StepBatch, step: int) -> Metrics:
        self.optimizer.lrs = self.method.learner.lrs() or self.optimizer.lrs
        if self.settings.updates_per_step > 1:
            self.snapshot.copy_weights()
        metrics = {"step": step, **dict.fromkeys(_ALWAYS_LOGGED), **batch.metrics}
        scored = [x for x in batch.trajectories if x.reward is not None]
        before = self.engine.policy.path.tokens_computed
        with self.engine.step(scored, is_fresh=bool(batch.fresh)) as record:
            metrics |= self.method.learner.learn(batch.trajectories, step)
        computed = self.engine.policy.path.tokens_computed - before
        metrics["tokens/computed"] = sum(self.context.processes.gather([computed]))
        metrics, norms = metrics | record.metrics, record.norms
        finite = [norm for norm in norms if math.isfinite(norm)]
        self.monitor.note(step, batch.trajectories, len(norms), len(finite))
        self.updates += len(finite)
        return metrics | {
            "grad_norm": mean(finite),
            "lr": self.optimizer.lr_at(step),
            "updates": len(finite),
        }

    def _evaluate_and_log(self, metrics: Metrics) -> None:
        """End a step. A run that was saved before this was done resumes here."""
        run, source, every = self.run, self.method.source, self.settings.run.eval_every
        run.stopping = self.context.processes.any(run.stopping or self.method.learner.is_done)
        is_last = run.step == self.settings.run.steps or run.stopping
        if is_last or source.ends_epoch or (every and run.step % every == 0):
            metrics |= self._evaluate()
        self._log(metrics)
        self._notify("on_step", metrics)
        if stage := source.end_step(metrics):
            run.stopping = run.stopping or source.is_done
            self._notify("on_stage_end", stage)
        self._take_snapshot()

    def _evaluate(self) -> Metrics:
        context = self.context
        seed_globals(
            self.settings.policy.seed, context.device, self.run.step, context.processes.rank, 1
        )
        with context.stopwatch("eval"):
            result = self.method.evaluate() if self.method.evaluate else None
        if result is None:
            return {}
        metrics, trajectories = result
        line = {"step": self.run.step, **metrics}
        self.run.evaluations.append(line)
        self.best.note(line)
        self.folder.append("evals", [line])
        self.folder.append("eval_samples", logged_samples(self.run.step, trajectories))
        self._notify("on_evaluation", line, trajectories)
        seconds = context.stopwatch.read()["time/eval"]
        return {f"eval/{name}": value for name, value in metrics.items()} | {"time/eval": seconds}

    def _log(self, metrics: Metrics) -> None:
        self.run.metrics, self.logged_step = metrics, metrics["step"]
        self.folder.append("metrics", [metrics])

    def log_unevaluated(self) -> None:
        """Log the metrics of a step whose evaluation failed. A resume replaces the line."""
        if (metrics := self.snapshot.state["unevaluated"]) and self.logged_step < metrics["step"]:
            self._log(metrics)

    def save(self) -> None:
        """Write the last finished step's checkpoint."""
        if self.saved_step == self.snapshot.step:
            return
        self.folder.sync_logs()
        state = self.snapshot.state | {"best": self.best.evaluation}
        state |= {"digests": self.method.source.digests, "model": self.model_identity}
        keep, add_files = self.settings.run.keep_checkpoints, self.method.learner.save_files
        spare = [self.best.step] if self.best.step else []
        self.checkpoints.save(state, self._tensors(), add_files, keep, spare)
        self.saved_step, self.run.best = self.snapshot.step, self.best.link()

    def restore(self, state: dict[str, Any]) -> None:
        """Resume from the newest checkpoint, whose JSON part is `state`."""
        self.run.step = self.saved_step = self.method.policy.version = state["step"]
        self.updates, self.optimizer.failures = state["updates"], state["failures"]
        self.monitor.idle_steps = state.get("idle_steps", 0)
        self.best.restore(state)
        if self.auto_lr:
            self.auto_lr.restore(state["auto_lr"])
        self.method.source.restore(state["source"])
        self.method.learner.restore(state["learner"])
        self.checkpoints.load(self._tensors(), self.method.learner.load_files)
        self._take_snapshot(state.get("unevaluated"))

    def _take_snapshot(self, unevaluated: Metrics | None = None) -> None:
        counts: dict[str, Any] = {"step": self.run.step, "updates": self.updates}
        counts["idle_steps"] = self.monitor.idle_steps
        if self.auto_lr:
            counts["auto_lr"] = self.auto_lr.state()
        self.snapshot = Snapshot(self.method, self.optimizer, counts, unevaluated or {})

    def _tensors(self) -> dict[str, Tensor]:
        tensors, learner = self.optimizer.tensors(), self.method.learner
        tensors |= learner.heads.state_dict(prefix="heads.")
        if learner.reference is not None:
            # What does not train is the same in the policy, and comes from the model's own files.
            for name, weight in learner.reference.named_parameters():
                if f"policy.{name}" in tensors:
                    tensors[f"reference.{name}"] = weight.detach()
        return tensors

    def _notify(self, event: str, *arguments: Any) -> None:
        """Call one hook of every callback.

        Once an update is applied, a callback's error waits until the step is finished.
        """
        for callback in self.callbacks:
            try:
                getattr(callback, event)(self.run, *arguments)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self.callback_error = self.callback_error or error
                if event in _BEFORE_UPDATE:
                    self._raise_callback_error()
        if event in _BEFORE_UPDATE:
            self.context.processes.wait()  # if it failed in one process, none may go on

    def _raise_callback_error(self) -> None:
        if self.callback_error:
            raise self.callback_error
