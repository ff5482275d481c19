"""Memory RL's source: stages, their epochs, and when each ends."""

import logging
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from afterword._support import seeds
from afterword.data.order import Order
from afterword.methods.memory.collector import Episode, MemoryCollector
from afterword.methods.memory.scripts import Script
from afterword.methods.memory.settings import MemorySettings, StageSettings
from afterword.rollouts.summary import Metrics, summarise
from afterword.training.method import Source, StepBatch
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)


@dataclass
class Stage:
    """One stage of the curriculum, with its encoded episodes and its collectors."""

    settings: StageSettings
    lrs: dict[str, float]  # of the parts that train
    scripts: list[Script]
    collector: MemoryCollector
    held_out: list[Script]
    eval_collector: MemoryCollector | None
    batch_size: int

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.scripts) / self.batch_size)

    @property
    def steps(self) -> float:
        given = self.settings
        return min(given.steps or math.inf, (given.epochs or math.inf) * self.epoch_steps)


@dataclass
class _Progress:
    stage: int = 0
    steps: int = 0  # done in this stage
    best: float | None = None
    epochs_since_best: int = 0


class Curriculum(Source):
    """A source that goes through the stages in order, and decides when each ends."""

    def __init__(
        self, stages: list[Stage], settings: MemorySettings, digests: dict[str, str]
    ) -> None:
        self.stages, self.settings, self.digests = stages, settings, digests
        self.orders = [
            Order(len(x.scripts), settings.policy.seed, settings.run.shuffle) for x in stages
        ]
        self.steps, self.progress = settings.run.steps, _Progress()
        self.description = "\n".join(map(self._describe, range(len(stages))))

    @property
    def stage(self) -> Stage:
        return self.stages[min(self.progress.stage, len(self.stages) - 1)]

    @property
    def is_done(self) -> bool:
        return self.progress.stage == len(self.stages)

    @property
    def ends_epoch(self) -> bool:
        steps = self.progress.steps
        return steps % self.stage.epoch_steps == 0 or steps >= self.stage.steps

    def batch(self, step: int) -> StepBatch:
        stage, progress, settings = self.stage, self.progress, self.settings
        epoch, number = divmod(progress.steps, stage.epoch_steps)
        start, size = number * stage.batch_size, len(stage.scripts)
        count = min(stage.batch_size, size - start)  # an epoch's last batch may be short
        indices = self.orders[progress.stage].take(epoch * size + start, count)
        members = settings.groups.group_size if stage.settings.method == "rl" else 1
        episodes = [
            self._episode(index, epoch, member, place * members + member)
            for place, index in enumerate(indices)
            for member in range(members)
        ]
        progress.steps += 1
        stage.collector.memory_policy.forget()
        metrics: Metrics = {"stage": progress.stage + 1, "epoch": epoch + 1}
        if stage.settings.method == "supervised":
            return StepBatch([answer for x in episodes for answer in x.as_written()], [], metrics)
        answers: list[Trajectory] = [*stage.collector.collect(episodes)]
        return StepBatch(answers, answers, metrics | summarise(answers))

    def evaluate(self) -> tuple[Metrics, list[Trajectory]] | None:
        stage = self.stage
        if stage.eval_collector is None:
            return None
        metrics, answers = stage.eval_collector.evaluate(stage.held_out, self.settings.policy.seed)
        return metrics | {"stage": self.progress.stage + 1}, answers

    def end_step(self, metrics: Metrics) -> int | None:
        progress, stage, score = self.progress, self.stage.settings, metrics.get("eval/reward/mean")
        reason = "it has run its length" if progress.steps >= self.stage.steps else None
        if self.ends_epoch and score is not None:
            progress.epochs_since_best += 1
            if progress.best is None or score > progress.best:
                progress.best, progress.epochs_since_best = score, 0
            if stage.stop_at is not None and score >= stage.stop_at:
                reason = f"held-out reward has reached {stage.stop_at:g}"
            elif progress.epochs_since_best >= (stage.patience or math.inf):
                reason = f"held-out reward has not risen for {stage.patience} epochs"
        if reason is None:
            return None
        self.progress = _Progress(progress.stage + 1)
        log.info("Stage %d ends at step %d: %s.", progress.stage + 1, metrics["step"], reason)
        return progress.stage + 1

    def state(self) -> dict[str, Any]:
        return asdict(self.progress)

    def restore(self, state: dict[str, Any]) -> None:
        self.progress = _Progress(**state)

    def _episode(self, index: int, epoch: int, member: int, group: int) -> Episode:
        """Set up an episode. Its random numbers depend on its index in the data, not its batch."""
        scripts, place = self.stage.scripts, (self.progress.stage, epoch, index)
        coin = np.random.default_rng((self.settings.policy.seed, seeds.RESETS, *place)).random()
        # What the row before it leaves: its own old memory would give its answers away.
        is_carried = coin >= self.stage.settings.reset_ratio and len(scripts) > 1
        seed = (self.settings.policy.seed, seeds.TRAINING, *place, member)
        return Episode(scripts[index], seed, group, scripts[index - 1] if is_carried else [])

    def _describe(self, index: int) -> str:
        stage = self.stages[index]
        length = f"up to {stage.steps:,.0f} steps" if stage.steps < math.inf else "the other steps"
        return (
            f"Stage {index + 1}, {stage.settings.method}: {length}, each on "
            f"{min(stage.batch_size, len(stage.scripts))} of {len(stage.scripts):,} episodes; "
            f"trains the {', '.join(stage.lrs)}."
        )
