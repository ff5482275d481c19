"""How outside code watches a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the doctor is a callback, and needs no torch
    from afterword.trajectory import Trajectory


@dataclass
class Run:
    """A run as callbacks see it, and as `train` returns it."""

    folder: Path
    settings: dict[str, Any]  # every one in effect, given or derived
    model: Any
    tokenizer: Any
    step: int = 0  # the step under way, or the last one done
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last step
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    stopping: bool = False

    def stop(self) -> None:
        """End the run after this step, saving it as if it were the last."""
        self.stopping = True


class Callback:
    """Override what you need. Under torchrun, callbacks run in every process."""

    def on_start(self, run: Run) -> None:
        """Before the first step. After a resume, `run.step` is the checkpoint's."""

    def on_batch(self, run: Run, trajectories: Sequence["Trajectory"]) -> None:
        """The step's batch is scored, and not yet trained on."""

    def on_gradient(self, run: Run) -> None:
        """One update's whole gradient is in the parameters' `.grad`, not yet clipped."""

    def on_update(self, run: Run) -> None:
        """The optimiser has stepped, for the policy and any critic together."""

    def on_stage_end(self, run: Run, stage: int) -> None:
        """A stage of a curriculum is over. They are numbered from 1."""

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        """The step is done and logged."""

    def on_evaluation(
        self, run: Run, metrics: dict[str, Any], trajectories: Sequence["Trajectory"]
    ) -> None:
        """Held-out data has been scored."""

    def on_end(self, run: Run) -> None:
        """The run is over, whether it finished or failed."""
