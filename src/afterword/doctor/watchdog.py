"""Warn of the doctor's findings while a run trains."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from afterword._support.json_types import JsonObject
from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory, read_history
from afterword.doctor.learning import verdict
from afterword.runs.callback import Callback, Run

if TYPE_CHECKING:
    from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)


class Watchdog(Callback):
    """The callback that runs the doctor during training.

    It reads the logs back ever less often, so that a long run's steps do not slow down.
    """

    def on_start(self, run: Run) -> None:
        self.warned: set[tuple[str, str | None]] = set()
        self.next_check = run.step + 1

    def on_batch(self, run: Run, trajectories: Sequence["Trajectory"]) -> None:
        if run.step == 1:  # before its update, which may take minutes
            self._warn(RunHistory(run.folder, run.settings, [{"step": 1} | run.batch_metrics], []))

    def on_step(self, run: Run, metrics: JsonObject) -> None:
        if run.step >= self.next_check:
            self._check(run)
            self.next_check = run.step + 1 + run.step // 20

    def on_end(self, run: Run) -> None:
        history = self._check(run)
        if history.lines:
            log.info("%s", verdict(history)[1])

    def _check(self, run: Run) -> RunHistory:
        history = read_history(run.folder)
        self._warn(history)
        return history

    def _warn(self, history: RunHistory) -> None:
        for finding in findings(history):
            if (finding.kind, finding.task) not in self.warned:
                self.warned.add((finding.kind, finding.task))
                log.warning("Since step %d: %s", finding.step, finding.message)
