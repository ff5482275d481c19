"""Send metrics to experiment trackers."""

import importlib
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from afterword._support import atomic
from afterword.errors import UsageError
from afterword.runs.callback import Callback, Run
from afterword.trajectory import Trajectory


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {k: x for k, x in metrics.items() if isinstance(x, int | float) and k != "step"}


class _Tracker(Callback):
    """A callback that passes each step's numeric metrics to `log`."""

    def log(self, numbers: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        self.log(_numbers(metrics), run.step)

    def on_evaluation(
        self, run: Run, metrics: dict[str, Any], trajectories: Sequence[Trajectory]
    ) -> None:
        if run.step == 0:  # later ones are part of their step's metrics
            self.log({f"eval/{name}": x for name, x in _numbers(metrics).items()}, 0)


class TensorBoard(_Tracker):
    """The tracker that writes event files into the run's `tensorboard/`."""

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run had logged after its last checkpoint.
        self.writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step + 1)

    def log(self, numbers: dict[str, float], step: int) -> None:
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)

    def on_end(self, run: Run) -> None:
        self.writer.close()


class Service(_Tracker):
    """The tracker for Weights & Biases, or for trackio, which has the same interface."""

    def __init__(self, name: str) -> None:
        try:
            self.client = importlib.import_module(name)
        except ImportError:
            raise UsageError(f"The tracker {name} is not installed: pip install {name}.") from None

    def on_start(self, run: Run) -> None:
        folder, service = run.folder.resolve(), self.client.__name__
        file = folder / "trackers.json"
        known = json.loads(file.read_bytes()) if file.exists() else {}
        options: dict[str, Any] = {"name": folder.name, "resume": "allow"}
        if service == "wandb":  # it resumes by id, and trackio by name
            identity = known.get(service) or _wandb_id(folder)
            options |= {"dir": folder, "id": identity}
        else:
            identity = options["name"] = known.get(service, folder.name)
            options["resume"] = "allow" if run.step else "never"
        project = os.environ.get(f"{service.upper()}_PROJECT", "afterword")
        self.client.init(project=project, config=run.settings, **options)
        atomic.write_text(file, json.dumps(known | {service: identity}))

    def log(self, numbers: dict[str, float], step: int) -> None:
        self.client.log(numbers, step=step)

    def on_end(self, run: Run) -> None:
        self.client.finish()


def _wandb_id(folder: Path) -> str:
    """Make a new id, unless wandb's own files show that the run has one, as in format 1."""
    earlier = sorted(folder.glob("wandb/*run-*/run-*.wandb"))
    if earlier:
        return earlier[-1].stem.removeprefix("run-")
    return os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)


def trackers(names: Sequence[str]) -> list[Callback]:
    """Make a callback for each named tracker."""
    return [TensorBoard() if x == "tensorboard" else Service(x) for x in names if x != "none"]
