"""Memory RL's source: stages, their epochs, and when each ends."""

import logging
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from afterword import seeds
from afterword.data.order import Order
from afterword.rollouts.player import Episode, Player
from afterword.rollouts.scripts import Script
from afterword.rollouts.summary import Metrics, summarise
from afterword.settings.memory import MemorySettings, Stage
from afterword.training.method import Batch, Source
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)


@dataclass
class Lesson:
    """A stage, made ready."""

    stage: Stage
    rates: dict[str, float]  # of the parts that train
    scripts: list[Script]
    player: Player
    held_out: list[Script]
    examiner: Player | None
    batch_size: int

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.scripts) / self.batch_size)

    @property
    def steps(self) -> float:
        stage = self.stage
        return min(stage.steps or math.inf, (stage.epochs or math.inf) * self.epoch_steps)


@dataclass
class _Progress:
    stage: int = 0
    steps: int = 0  # done in this stage
    best: float | None = None
    epochs_since_best: int = 0


class Curriculum(Source):
    def __init__(
        self, lessons: list[Lesson], settings: MemorySettings, digests: dict[str, str]
    ) -> None:
        self.lessons, self.settings, self.digests = lessons, settings, digests
        self.orders = [Order(len(x.scripts), settings.seed, settings.shuffle) for x in lessons]
        self.progress = _Progress()
        self.description = "\n".join(map(self._describe, range(len(lessons))))

    @property
    def lesson(self) -> Lesson:
        return self.lessons[min(self.progress.stage, len(self.lessons) - 1)]

    @property
    def is_done(self) -> bool:
        return self.progress.stage == len(self.lessons)

    @property
    def ends_epoch(self) -> bool:
        steps = self.progress.steps
        return steps % self.lesson.epoch_steps == 0 or steps >= self.lesson.steps

    def batch(self, step: int) -> Batch:
        lesson, progress, settings = self.lesson, self.progress, self.settings
        epoch, number = divmod(progress.steps, lesson.epoch_steps)
        start, size = number * lesson.batch_size, len(lesson.scripts)
        count = min(lesson.batch_size, size - start)  # an epoch's last batch may be short
        indices = self.orders[progress.stage].take(epoch * size + start, count)
        members = settings.group_size if lesson.stage.method == "rl" else 1
        episodes = [
            self._episode(index, epoch, member, place * members + member)
            for place, index in enumerate(indices)
            for member in range(members)
        ]
        progress.steps += 1
        lesson.player.recall.forget()
        metrics: Metrics = {"stage": progress.stage + 1, "epoch": epoch + 1}
        if lesson.stage.method == "supervised":
            return Batch([row for x in episodes for row in x.as_written()], [], metrics)
        rows: list[Trajectory] = [*lesson.player.collect(episodes)]
        return Batch(rows, rows, metrics | summarise(rows))

    def evaluate(self) -> tuple[Metrics, list[Trajectory]] | None:
        if (lesson := self.lesson).examiner is None:
            return None
        metrics, rows = lesson.examiner.evaluate(lesson.held_out, self.settings.seed)
        return metrics | {"stage": self.progress.stage + 1}, rows

    def end_step(self, metrics: Metrics) -> int | None:
        progress, stage, score = self.progress, self.lesson.stage, metrics.get("eval/reward/mean")
        reason = "it has run its length" if progress.steps >= self.lesson.steps else None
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
        """All that is random in it depends on its index in the data, and not on its batch."""
        scripts, place = self.lesson.scripts, (self.progress.stage, epoch, index)
        coin = np.random.default_rng((self.settings.seed, seeds.RESETS, *place)).random()
        # What the row before it leaves: its own old memory would give its answers away.
        is_carried = coin >= self.lesson.stage.reset_ratio and len(scripts) > 1
        seed = (self.settings.seed, seeds.TRAINING, *place, member)
        return Episode(scripts[index], seed, group, scripts[index - 1] if is_carried else [])

    def _describe(self, index: int) -> str:
        lesson = self.lessons[index]
        length = (
            f"up to {lesson.steps:,.0f} steps" if lesson.steps < math.inf else "the other steps"
        )
        return (
            f"Stage {index + 1}, {lesson.stage.method}: {length}, each on "
            f"{min(lesson.batch_size, len(lesson.scripts))} of {len(lesson.scripts):,} episodes; "
            f"trains the {', '.join(lesson.rates)}."
        )
