"""The settings of training from preference pairs."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from afterword._support import choices
from afterword.settings.base import OneOrMore, needs
from afterword.settings.data import PairDataSettings
from afterword.settings.run import HeldOutScore, TrainSettings
from afterword.settings.sampling import TemplateSettings


class PairSettings(PairDataSettings, TemplateSettings, TrainSettings):
    """Preference pairs (dpo, reward_model)"""

    prompts_per_step: PositiveInt = 32
    """Pairs in a batch, over all processes."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in a prompt with one reply. By default the model's context."""
    truncate: Literal["right", "left"] = "right"
    """The side on which a longer one is cut."""

    @property
    def held_out_score(self) -> HeldOutScore:
        return HeldOutScore("accuracy", higher_is_better=True)

    def unused(self) -> dict[str, str]:
        samples = "an algorithm that samples", "kv_cache_gb", "gather_for_sampling"
        return super().unused() | needs(False, *samples)


class DPOSettings(PairSettings):
    """Preference pairs (dpo, reward_model)"""

    title = "Direct Preference Optimization, from chosen and rejected replies (arXiv 2305.18290)"
    lr_share = 0.25  # its loss is as content with unlearning the rejected replies

    dpo_beta: PositiveFloat = 0.1
    """How closely DPO holds the policy to the starting model."""
    dpo_loss: Annotated[list[choices.DPOLoss], OneOrMore, Field(min_length=1)] = ["sigmoid"]
    """DPO's loss, or several to add up."""
    dpo_loss_weights: Annotated[list[PositiveFloat], OneOrMore] | None = None
    """One weight for each of those losses. By default all are 1."""


class RewardModelSettings(PairSettings):
    """Preference pairs (dpo, reward_model)"""

    title = "A reward model for --reward model:RUN, from chosen and rejected replies"
    lr_share = 0.5

    truncate: Literal["right", "left"] = "left"
    """The side on which a longer one is cut."""
    center_coef: NonNegativeFloat = 0.0
    """The weight of (chosen + rejected score) squared, which keeps a reward model's mean near 0."""
