"""The settings of a run: its length, what it writes, and how it fits the devices."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from afterword._support.choices import DEFAULT_ALGORITHM
from afterword.errors import UsageError
from afterword.settings.base import Settings, needs
from afterword.settings.model import SavePrecision
from afterword.settings.sources import DataSource
from afterword.settings.types import MAY_CHANGE, PATH, NameOrObject, OneOrMore


class RunSettings(Settings):
    """A run's length, its evaluations and what it writes."""

    title = "Run"

    out: Annotated[NameOrObject, MAY_CHANGE, PATH]
    """The run's folder, which must be new or empty. For `collect`, a store, which is added to."""
    algorithm: str = DEFAULT_ALGORITHM
    """The training algorithm. See `afterword algorithms`."""
    steps: Annotated[PositiveInt, MAY_CHANGE] = 100
    """Batches to train on."""
    epochs: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """Passes over the data, in place of steps; rounded up to a whole step."""
    prompts_per_step: PositiveInt = 8
    """Prompts in a batch, over all processes. Offline it counts samples, by default 32."""
    shuffle: bool = True
    """Shuffle the data anew for each epoch."""
    eval_data: Annotated[DataSource, MAY_CHANGE, PATH] = None
    """Held-out rows, scored before training, after it, and every eval_every steps."""
    eval_every: Annotated[PositiveInt | None, MAY_CHANGE] = 25
    """Steps between evaluations."""
    checkpoint_every: Annotated[NonNegativeInt, MAY_CHANGE] = 50
    """Steps between checkpoints; the last step writes one too. With 0, only a broken run does."""
    keep_checkpoints: Annotated[PositiveInt, MAY_CHANGE] = 2
    """How many of the newest checkpoints stay."""
    keep_best: bool = False
    """Keep the best checkpoint by held-out score, as OUT/best."""
    save_precision: Annotated[SavePrecision | None, MAY_CHANGE] = None
    """The precision of the saved model. By default fp32; bf16 is rounded stochastically."""
    save_merged: Annotated[bool | None, MAY_CHANGE] = None
    """After LoRA: whether OUT/model holds the merged weights, or the adapter. By default the merged
    weights, if there are under a billion of them or save_precision is given."""
    resume: Annotated[bool, MAY_CHANGE] = False
    """Continue the run in `out`, or start it if it has no checkpoint yet."""
    deterministic: Annotated[bool, MAY_CHANGE] = False
    """Use only kernels that repeat their results, so that on a GPU too a resumed run equals an
    unbroken one bit for bit. It is slower there."""
    trackers: Annotated[
        list[Literal["tensorboard", "wandb", "trackio", "none"]], OneOrMore, MAY_CHANGE
    ] = ["tensorboard"]
    """Where metrics go, besides metrics.jsonl."""
    report: Annotated[bool, MAY_CHANGE] = True
    """Keep report.html up to date."""
    quiet: Annotated[bool, MAY_CHANGE] = False
    """Print warnings only."""
    dry_run: Annotated[bool, MAY_CHANGE] = False
    """Check the data, template, reward and settings, and print the plan for memory as JSON. It
    loads no weights and writes nothing."""

    def count_steps(self, rows: int, rows_per_step: int) -> int:
        """Return the run's length, which `epochs` gives once the rows are counted."""
        if not self.epochs:
            return self.steps
        # Rounded first, or 1.1 passes over 100 rows would take 111.
        return max(1, math.ceil(round(self.epochs * rows / rows_per_step, 9)))

    def unused(self) -> dict[str, str]:
        return needs(self.save_merged is not False, "the merged weights", "save_precision")

    def check(self) -> None:
        is_mixed = "none" in self.trackers and len(set(self.trackers)) > 1
        if is_mixed and not self.is_stored("trackers"):
            raise UsageError("trackers has 'none' beside others. Give it alone, or leave it out.")


class PlanSettings(Settings):
    """How a model that trains is fitted to the devices."""

    title = "Devices and memory"

    device_memory: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """The GB of each device that the run is planned for, and is refused if it would pass. By
    default all that the device has."""
    activation_checkpointing: Annotated[bool | None, MAY_CHANGE] = None
    """Compute each layer again in the backward pass: less memory, more time. By default, only
    where the run would not fit without."""
    shard: Annotated[bool, MAY_CHANGE] = False
    """Under torchrun, divide the weights and the optimiser among the processes (FSDP2)."""
    gather_for_sampling: Annotated[bool | None, MAY_CHANGE] = None
    """With shard: gather the weights once per batch, not per token. By default, if they fit."""

    def unused(self) -> dict[str, str]:
        return needs(self.shard, "shard", "gather_for_sampling")


def overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Lay later settings over earlier ones. Either of `steps` and `epochs` replaces the other."""
    length = {"steps", "epochs"}
    if length <= later.keys():
        raise UsageError("Give steps or epochs, not both: each is the run's length.")
    replaced = length if length & later.keys() else set()
    return {name: x for name, x in earlier.items() if name not in replaced} | dict(later)
