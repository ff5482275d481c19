"""Follow a run's best held-out score, and keep a link to its checkpoint."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from afterword.rollouts.evaluation import mostly_unscored, outscores
from afterword.rollouts.summary import Metrics
from afterword.runs.folder import RunFolder
from afterword.settings.training import HeldOutScore

log = logging.getLogger(__name__)


@dataclass
class Best:
    """The step with the best held-out score so far. Of equals, the earliest counts."""

    score: HeldOutScore | None  # None if the run does not keep its best
    folder: RunFolder
    evaluation: Metrics | None = None  # of that step

    @property
    def step(self) -> int | None:
        return self.evaluation["step"] if self.evaluation else None

    def note(self, evaluation: Metrics) -> None:
        """Take an evaluation as the best, if it is. Step 0 has no checkpoint, and never is."""
        if evaluation["step"] and self._is_better(evaluation, self.evaluation):
            self.evaluation = evaluation

    def restore(self, state: dict[str, Any]) -> None:
        self.evaluation = state.get("best")
        if self.step and not self.folder.checkpoint(self.step).is_dir():
            log.warning("The best checkpoint, of step %d, is gone. The search restarts.", self.step)
            self.evaluation = None

    def link(self) -> Path | None:
        """Point the run's `best` at that step's checkpoint, and return the way to it."""
        return self.folder.link_best(self.step) if self.score else None

    def announce(self, path: Path | None, evaluations: list[Metrics]) -> None:
        """Name the best checkpoint, and warn if the starting model was as good."""
        if not self.score:
            return
        if not self.evaluation:
            log.warning("No checkpoint is the best: no evaluation gave a %s.", self.score.metric)
            return
        log.info(
            "The best checkpoint is %s: step %d, with a held-out %s of %.3f. Give that path to "
            "eval, generate or export.",
            *(path, self.step, self.score.metric, self.evaluation[self.score.metric]),
        )
        start = next((x for x in evaluations if x["step"] == 0), None)
        if start and self._is_sound(start) and not self._is_better(self.evaluation, start):
            log.warning(
                "No checkpoint did better than the starting model, whose held-out %s is %.3f.",
                *(self.score.metric, start[self.score.metric]),
            )

    def _is_sound(self, evaluation: Metrics) -> bool:
        is_check = self.score is not None and self.score.metric == "check/mean"
        return not mostly_unscored(evaluation, "check" if is_check else "reward")

    def _is_better(self, new: Metrics, old: Metrics | None) -> bool:
        if not self.score or not _is_number(value := new.get(self.score.metric)):
            return False
        if not self._is_sound(new):
            return False
        if not old or not _is_number(earlier := old.get(self.score.metric)):
            return True
        if self.score.by_stage and new["stage"] != old["stage"]:
            return True
        if self.score.metric in ("reward/mean", "check/mean"):
            return outscores(new, old, self.score.metric.removesuffix("/mean"))
        return bool(value > earlier if self.score.higher_is_better else value < earlier)


def _is_number(value: Any) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)
