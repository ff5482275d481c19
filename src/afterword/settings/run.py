"""The settings that every training run has."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from afterword.errors import UsageError
from afterword.settings.base import OneOrMore, Settings, Source, needs
from afterword.settings.data import FileSettings
from afterword.settings.model import ModelSettings, SaveSettings


class HeldOutScore(NamedTuple):
    """The metric of a method's evaluations by which checkpoints are ranked."""

    metric: str
    higher_is_better: bool
    by_stage: bool = False  # each stage has a test of its own, so only the latest is ranked


class RunSettings(Settings):
    """Run"""

    out: Source
    """The run's folder, which must be new or empty."""
    algorithm: str = "dapo"
    """The training algorithm. See `afterword algorithms`."""
    steps: PositiveInt = 100
    """Batches to train on."""
    epochs: PositiveFloat | None = None
    """Passes over the data, in place of steps; rounded up to a whole step."""
    shuffle: bool = True
    """Shuffle the data anew for each epoch."""
    eval_data: Source = None
    """Held-out rows, scored before training, after it, and every eval_every steps."""
    eval_every: PositiveInt = 25
    """Steps between evaluations."""
    checkpoint_every: NonNegativeInt = 50
    """Steps between checkpoints; the last step writes one too. With 0, only a broken run does."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    keep_best: bool = False
    """Keep the best checkpoint by held-out score, as OUT/best."""
    resume: bool = False
    """Continue the run in `out`, or start it if it has no checkpoint yet."""
    deterministic: bool = False
    """Use only kernels that repeat their results, so that on a GPU too a resumed run equals an
    unbroken one bit for bit. It is slower there."""
    trackers: Annotated[list[Literal["tensorboard", "wandb", "trackio", "none"]], OneOrMore] = [
        "tensorboard"
    ]
    """Where metrics go, besides metrics.jsonl."""
    report: bool = True
    """Keep report.html up to date."""
    quiet: bool = False
    """Print warnings only."""
    dry_run: bool = False
    """Check the data, template, reward and settings, and print the plan for memory as JSON. It
    loads no weights and writes nothing."""
    device_memory: PositiveFloat | None = None
    """The GB of each device that the run is planned for, and is refused if it would pass. By
    default all that the device has."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass: less memory, more time. By default, only
    where the run would not fit without."""
    shard: bool = False
    """Under torchrun, divide the weights and the optimiser among the processes (FSDP2)."""
    gather_for_sampling: bool | None = None
    """With shard: gather the weights once per batch, not per token. By default, if they fit."""

    def check_together(self) -> None:
        super().check_together()
        is_mixed = "none" in self.trackers and len(set(self.trackers)) > 1
        if is_mixed and not self.is_stored("trackers"):
            raise UsageError("trackers has 'none' beside others. Give it alone, or leave it out.")

    def unused(self) -> dict[str, str]:
        evaluates = needs(self.eval_data is not None, "eval_data", "eval_every")
        evaluates |= needs(not (evaluates and self.keep_best), "eval_data", "keep_best")
        return super().unused() | evaluates | needs(self.shard, "shard", "gather_for_sampling")


class OptimizerSettings(Settings):
    """Optimiser (AdamW)"""

    steers_lr: ClassVar[bool] = False  # whether `auto` follows the KL, or is one number
    lr_share: ClassVar[float] = 1.0  # of supervised training's rate, that `auto` starts at

    lr: NonNegativeFloat | Literal["auto"] = "auto"
    """The learning rate. The policy-gradient methods and KLPO steer `auto` by the KL of each
    update; the others choose it by the model's width. Memory RL takes a number, by default 1e-3."""
    step_kl: PositiveFloat = 0.01
    """The KL per token that a step with a steered lr aims at, as a multiple of the squared
    entropy. Four times as much is about twice the learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from 0."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, not to biases and norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient norm to this. 0 switches clipping off."""
    lora_rank: NonNegativeInt = 0
    """The rank of LoRA adapters. 0 trains all weights."""
    lora_alpha: PositiveFloat | None = None
    """Adapters are scaled by alpha / rank. By default twice the rank."""
    lora_targets: Annotated[list[str], OneOrMore] = ["all-linear"]
    """Names of the layers that get adapters."""

    def unused(self) -> dict[str, str]:
        lora = needs(self.lora_rank, "a lora_rank", "lora_alpha", "lora_targets")
        steered = needs(self.lr == "auto", "lr auto", "step_kl")
        steered |= needs(self.steers_lr, "a policy-gradient method or KLPO", "step_kl")
        return super().unused() | lora | steered


class TrainSettings(OptimizerSettings, RunSettings, FileSettings, SaveSettings, ModelSettings):
    """The settings that every training method starts from."""

    title: ClassVar[str] = ""
    # For resuming: what runs had that are older than a setting, where its default may differ.
    former: ClassVar[dict[str, Any]] = {}

    @property
    def updates_per_step(self) -> int:
        """The most optimiser updates that one step makes."""
        return 1

    @property
    def held_out_score(self) -> HeldOutScore:
        return HeldOutScore("loss", higher_is_better=False)

    def count_steps(self, rows: int, rows_per_step: int) -> None:
        """Set `steps` from `epochs`, if that is given. A source calls this once it has its rows."""
        if self.epochs:  # rounded first, or 1.1 passes over 100 rows would take 111
            self.steps = max(1, math.ceil(round(self.epochs * rows / rows_per_step, 9)))

    def table_source(self, name: str) -> Any:
        """Return the table that a checkpoint's digest of this name was made from, if any."""
        return getattr(self, name) if name in ("data", "eval_data") else None


def overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Lay later settings over earlier ones. Either of `steps` and `epochs` replaces the other."""
    length = {"steps", "epochs"}
    if length <= later.keys():
        raise UsageError("Give steps or epochs, not both: each is the run's length.")
    replaced = length if length & later.keys() else set()
    return {name: x for name, x in earlier.items() if name not in replaced} | dict(later)
