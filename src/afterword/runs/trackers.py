"""Metrics sent to experiment trackers."""

from collections.abc import Callable, Sequence
from typing import Any

from afterword.runs.callback import Callback, Run
from afterword.trajectory import Trajectory


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {k: x for k, x in metrics.items() if isinstance(x, int | float) and k != "step"}


class TensorBoard(Callback):
    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run had logged after its last checkpoint.
        self.writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step + 1)

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        for name, value in _numbers(metrics).items():
            self.writer.add_scalar(name, value, run.step)

    def on_evaluation(
        self, run: Run, metrics: dict[str, Any], trajectories: Sequence[Trajectory]
    ) -> None:
        if run.step == 0:  # later ones are part of their step's metrics
            self.on_step(run, {f"eval/{name}": x for name, x in _numbers(metrics).items()})

    def on_end(self, run: Run) -> None:
        self.writer.close()


TRACKERS: dict[str, Callable[[], Callback]] = {"tensorboard": TensorBoard, "none": Callback}
