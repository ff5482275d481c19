"""The settings of on-policy distillation."""

from typing import ClassVar

from pydantic import PositiveInt

from afterword.settings.base import Source, needs
from afterword.settings.online import OnlineSettings
from afterword.settings.run import HeldOutScore


class DistillSettings(OnlineSettings):
    """Teacher"""

    title = "On-policy distillation: learn a --teacher's distribution, on the model's own samples"
    needs_reward: ClassVar[bool] = False

    teacher: Source
    """A model with the same tokenizer, which grades each token that the policy samples."""
    prompts_per_step: PositiveInt = 32
    """Prompts in a batch, over all processes."""
    group_size: PositiveInt = 1
    """Completions for each prompt."""

    @property
    def is_scored(self) -> bool:
        """Whether samples get a reward. It is only measured: the loss is the teacher's alone."""
        return bool(self.reward) or self.env is not None or self.has_agent

    @property
    def held_out_score(self) -> HeldOutScore:
        return super().held_out_score if self.is_scored else HeldOutScore("teacher/kl", False)

    def unused(self) -> dict[str, str]:
        learns_reward = "an algorithm that learns from a reward, such as dapo with --teacher"
        return (
            super().unused()
            | needs(self.reward, "a reward", "reward_weights", "reward_timeout", "reward_workers")
            | needs(False, learns_reward, "kl_coef", "think_kl_weight", "overlong_buffer")
        )
