"""The sections that every training method has."""

from typing import Any, ClassVar, NamedTuple

from afterword.settings.base import Settings, needs
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings
from afterword.settings.optimizer import LoraSettings, OptimizerSettings
from afterword.settings.run import PlanSettings, RunSettings


class HeldOutScore(NamedTuple):
    """The metric of a method's evaluations by which checkpoints are ranked."""

    metric: str
    higher_is_better: bool
    by_stage: bool = False  # each stage has a test of its own, so only the latest is ranked


class TrainSettings(Settings):
    """The settings that every training method starts from."""

    summary: ClassVar[str] = ""  # its line in `afterword algorithms`
    steers_lr: ClassVar[bool] = False  # whether lr `auto` follows the KL, or is one number
    lr_share: ClassVar[float] = 1.0  # of supervised training's rate, that `auto` starts at
    samples: ClassVar[bool] = False  # whether it ever samples from the model
    required: ClassVar[tuple[str, ...]] = ("data",)

    policy: ModelSettings
    inputs: DataSettings
    run: RunSettings
    optimizer: OptimizerSettings
    lora: LoraSettings
    planning: PlanSettings

    @property
    def updates_per_step(self) -> int:
        """The most optimiser updates that one step makes."""
        return 1

    @property
    def held_out_score(self) -> HeldOutScore:
        return HeldOutScore("loss", higher_is_better=False)

    @property
    def tables(self) -> dict[str, Any]:
        """The source of each table that is given, by the name of its digest in a checkpoint."""
        sources = {"data": self.inputs.data, "eval_data": self.run.eval_data}
        return {name: source for name, source in sources.items() if source is not None}

    def unused(self) -> dict[str, str]:
        evaluates = any(name.endswith("eval_data") for name in self.tables)
        sampling = "an algorithm that samples", "kv_cache_gb", "gather_for_sampling"
        adapts_named = self.lora.lora_rank and isinstance(self.policy.model, str)
        return (
            self.inputs.unused_header(*self.tables.values())
            | needs(adapts_named, "lora_rank, and a model that is given by name", "save_merged")
            | needs(evaluates, "eval_data", "eval_every", "eval_samples", "eval_temperature")
            | needs(evaluates, "eval_data", "eval_reward")
            | needs(evaluates or not self.run.keep_best, "eval_data", "keep_best")
            | needs(self.steers_lr, "a policy-gradient method or KLPO", "step_kl")
            | needs(self.samples, *sampling)
        )
