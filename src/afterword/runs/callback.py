"""The callback interface, through which outside code watches a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afterword._support.json_types import JsonObject

if TYPE_CHECKING:  # the doctor is a callback, and needs no torch
    from afterword.trajectory import Trajectory


@dataclass
class Run:
    """A run as callbacks see it, and as `train` returns it."""

    folder: Path
    settings: JsonObject  # every one in effect, given or derived
    model: Any
    tokenizer: Any
    step: int = 0  # the step under way, or the last one done
    metrics: JsonObject = field(default_factory=dict)  # of the last step
    evaluations: list[JsonObject] = field(default_factory=list)
    stopping: bool = False
    best: Path | None = None  # with keep_best: the best checkpoint so far, which is a model
    batch_metrics: JsonObject = field(default_factory=dict)  # of the latest scored batch

    def stop(self) -> None:
        """End the run after this step, saving it as if it were the last."""
        self.stopping = True


class Callback:
    """Hooks that the training loop calls at each point of a run.

    Override what you need. Under torchrun, callbacks run in every process.
    """

    def on_start(self, run: Run) -> None:
        """Run before the first step. After a resume, `run.step` is the checkpoint's."""

    def on_batch(self, run: Run, trajectories: Sequence["Trajectory"]) -> None:
        """Run once the step's batch is scored, before it is trained on."""

    def on_gradient(self, run: Run) -> None:
        """Run once an update's whole gradient is in the parameters' `.grad`, before clipping."""

    def on_update(self, run: Run) -> None:
        """Run after each optimiser step, which covers the policy and any critic together."""

    def on_stage_end(self, run: Run, stage: int) -> None:
        """Run when a stage of a curriculum ends. Stages are numbered from 1."""

    def on_step(self, run: Run, metrics: JsonObject) -> None:
        """Run once the step is done and logged."""

    def on_evaluation(
        self, run: Run, metrics: JsonObject, trajectories: Sequence["Trajectory"]
    ) -> None:
        """Run after held-out data has been scored."""

    def on_end(self, run: Run) -> None:
        """Run when the run is over, whether it finished or failed."""
