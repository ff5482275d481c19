"""The settings of `afterword.Engine`."""

from pydantic import PositiveInt

from afterword.errors import UsageError
from afterword.settings.base import Settings, all_but, needs
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings, SavePrecision
from afterword.settings.optimizer import LoraSettings, OptimizerSettings
from afterword.settings.run import PlanSettings
from afterword.settings.sampling import SamplingSettings


class EngineSettings(Settings):
    """A model that trains, its optimiser, and its way of making prompts."""

    without = (
        "data",
        "header",
        "prompt_column",
        "device_memory",
        *all_but(SamplingSettings, "stop"),
    )

    policy: ModelSettings
    optimizer: OptimizerSettings
    lora: LoraSettings
    planning: PlanSettings
    inputs: DataSettings
    sampling: SamplingSettings

    steps: PositiveInt | None = None
    """The number of updates over which an lr_schedule runs."""
    reference: bool = False
    """Keep a frozen copy of the starting model, for `logprobs(..., reference=True)`."""
    save_precision: SavePrecision | None = None
    """The precision of the saved model. By default fp32; bf16 is rounded stochastically."""

    def unused(self) -> dict[str, str]:
        return needs(self.optimizer.lr_schedule != "constant", "an lr_schedule", "steps")

    def check(self) -> None:
        if self.optimizer.lr_schedule != "constant" and self.steps is None:
            raise UsageError("lr_schedule needs steps, the number of updates that it runs over.")
