"""The settings of training from preference pairs."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from afterword._support import choices
from afterword.settings.data import PairColumns
from afterword.settings.lengths import LengthSettings
from afterword.settings.training import HeldOutScore, TrainSettings
from afterword.settings.types import OneOrMore


class PairSettings(TrainSettings):
    """The settings that DPO and reward models share."""

    title = "Preference pairs (dpo, reward_model)"
    defaults = {"prompts_per_step": 32}

    columns: PairColumns
    lengths: LengthSettings

    @property
    def held_out_score(self) -> HeldOutScore:
        return HeldOutScore("accuracy", higher_is_better=True)


class DPOSettings(PairSettings):
    """The settings of DPO."""

    summary = "Direct Preference Optimization, from chosen and rejected replies (arXiv 2305.18290)"
    lr_share = 0.25  # large steps lower the chosen replies' probability along with the others'

    dpo_beta: PositiveFloat = 0.1
    """How closely DPO holds the policy to the starting model."""
    dpo_loss: Annotated[list[choices.DPOLoss], OneOrMore, Field(min_length=1)] = ["sigmoid"]
    """DPO's loss, or several to add up."""
    dpo_loss_weights: Annotated[list[PositiveFloat], OneOrMore] | None = None
    """One weight for each of those losses. By default all are 1."""


class RewardModelSettings(PairSettings):
    """The settings of training a reward model."""

    summary = "A reward model for --reward model:RUN, from chosen and rejected replies"
    lr_share, defaults = 0.5, {**PairSettings.defaults, "truncate": "left"}

    center_coef: NonNegativeFloat = 0.0
    """The weight of (chosen + rejected score) squared, which keeps a reward model's mean near 0."""
