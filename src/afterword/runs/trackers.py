"""Send metrics to experiment trackers."""

import importlib
import json
import os
import secrets
import sys
from collections.abc import Sequence

from afterword._support import atomic
from afterword._support.json_types import JsonObject
from afterword._support.secrets import masked_arguments
from afterword.errors import UsageError
from afterword.runs import migrations
from afterword.runs.callback import Callback, Run
from afterword.trajectory import Trajectory


def _numbers(metrics: JsonObject) -> dict[str, float]:
    return {k: x for k, x in metrics.items() if isinstance(x, int | float) and k != "step"}


class _Tracker(Callback):
    """A callback that passes each step's numeric metrics to `log`."""

    def log(self, numbers: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def on_step(self, run: Run, metrics: JsonObject) -> None:
        self.log(_numbers(metrics), run.step)

    def on_evaluation(
        self, run: Run, metrics: JsonObject, trajectories: Sequence[Trajectory]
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
    """A tracker with wandb's interface. A run that the caller has open is used, and left open."""

    def __init__(self, name: str) -> None:
        try:
            self.client = importlib.import_module(name)
        except ImportError:
            raise UsageError(f"The tracker {name} is not installed: pip install {name}.") from None
        self.name, self.is_ours = name, False

    def on_start(self, run: Run) -> None:
        file = run.folder.resolve() / "trackers.json"
        known = json.loads(file.read_bytes()) if file.exists() else {}
        project = os.environ.get(f"{self.name.upper()}_PROJECT", "afterword")
        with masked_arguments():  # both record the command line
            identity = self.open(run, project, known.get(self.name))
        self.is_ours = identity is not None
        if self.is_ours:
            atomic.write_text(file, json.dumps(known | {self.name: identity}))

    def open(self, run: Run, project: str, identity: str | None) -> str | None:
        """Start or resume a run, and return what it is known by; None if the caller has one."""
        raise NotImplementedError

    def log(self, numbers: dict[str, float], step: int) -> None:
        if self.is_ours:
            self.client.log(numbers, step=step)
        else:  # the caller's run may be at a later step, and wandb drops what is logged before it
            self.client.log(numbers | {"afterword/step": step})

    def on_end(self, run: Run) -> None:
        if self.is_ours:
            self.client.finish()


class Wandb(Service):
    """The tracker for Weights & Biases, which resumes a run by its id."""

    def open(self, run: Run, project: str, identity: str | None) -> str | None:
        folder, callers = run.folder.resolve(), self.client.run
        identity = identity or migrations.wandb_id(folder) or os.environ.get("WANDB_RUN_ID")
        identity = identity or secrets.token_hex(6)
        options = {"name": folder.name, "dir": folder, "id": identity, "resume": "allow"}
        if callers is not None:  # in a notebook, the default is to finish it
            options["reinit"] = "return_previous"
        opened = self.client.init(project=project, config=run.settings, **options)
        return None if callers is not None and opened is callers else identity


class Trackio(Service):
    """The tracker for trackio, which resumes a run by its name."""

    def open(self, run: Run, project: str, identity: str | None) -> str | None:
        # Its `init` finishes any open run, and only this module tells whether there is one.
        state = sys.modules.get("trackio.context_vars")
        latest = state.current_run.get() if state else None
        if latest is not None and not latest._stop_flag.is_set():  # `Run.finish` sets it
            return None
        name, resume = identity or run.folder.resolve().name, "allow" if run.step else "never"
        self.client.init(project=project, config=run.settings, name=name, resume=resume)
        return name


def trackers(names: Sequence[str]) -> list[Callback]:
    """Make a callback for each named tracker."""
    services = {"wandb": Wandb, "trackio": Trackio}
    return [TensorBoard() if x == "tensorboard" else services[x](x) for x in names if x != "none"]
