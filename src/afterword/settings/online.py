"""The settings of methods that sample and score their own completions."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from afterword.errors import UsageError
from afterword.settings.base import needs
from afterword.settings.data import DataSettings
from afterword.settings.reward import RewardSettings, TaskSettings
from afterword.settings.run import HeldOutScore, TrainSettings
from afterword.settings.sampling import LimitSettings, SamplingSettings
from afterword.settings.server import MOST_TEMPERATURE, ServerSettings


class BatchSettings(RewardSettings, LimitSettings):
    """Online training"""

    prompts_per_step: PositiveInt = 8
    """Prompts in a batch, over all processes. Offline it counts samples, by default 32."""
    group_size: PositiveInt = 8
    """Completions for each prompt."""
    temperature: float = Field(1.0, ge=0.01)
    """The temperature of sampling, and of the log-probs that are trained."""
    think_unclosed: Literal["auto", "inside", "outside"] = "auto"
    """Whether an unclosed thinking span counts as thinking. `auto`: only if it was cut off."""


class RLSettings(BatchSettings, TrainSettings):
    """Online training"""

    eval_temperature: NonNegativeFloat | None = None
    """The temperature on held-out prompts. By default that of training; 0 is greedy."""
    kl_coef: NonNegativeFloat | None = None
    """The weight of the KL penalty from the starting model. By default the algorithm's own."""
    think_kl_weight: NonNegativeFloat = 1.0
    """Multiplies the KL penalty inside thinking spans."""

    @property
    def held_out_score(self) -> HeldOutScore:
        return HeldOutScore("reward/mean", higher_is_better=True)

    def unused(self) -> dict[str, str]:
        evaluates = self.eval_data is not None
        return super().unused() | needs(evaluates, "eval_data", "eval_samples", "eval_temperature")


class PromptSettings(BatchSettings, TaskSettings, SamplingSettings, DataSettings):
    """Online training"""

    overlong_buffer: NonNegativeInt = 0
    """DAPO's length penalty: over this many tokens before the limit, the reward falls by 1."""


class OnlineSettings(ServerSettings, PromptSettings, RLSettings):
    """Online training"""

    eval_samples: PositiveInt = 1
    """Completions for each held-out prompt."""
    max_lag: NonNegativeInt = 0
    """Sample up to this many steps ahead, so that training goes on while rollouts wait."""

    @model_validator(mode="after")
    def _own_pace_under_a_lag(self) -> Self:
        # Timing matters then anyway, and only so do all of an episode's calls share a thread.
        if self.max_lag and "lock_step" not in self.model_fields_set:
            self.lock_step = False
        return self

    def check_together(self) -> None:
        super().check_together()
        if self.server and max(self.temperature, self.eval_temperature or 0) > MOST_TEMPERATURE:
            raise UsageError(f"A server takes a temperature of at most {MOST_TEMPERATURE:g}.")

    def unused(self) -> dict[str, str]:
        own = "sampling in this process, with no server", "kv_cache_gb", "gather_for_sampling"
        return super().unused() | needs(not self.server, *own)
