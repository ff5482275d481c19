"""The settings of training from written samples: ILQL and supervised."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from afterword.settings.base import Settings, needs
from afterword.settings.data import ScoredColumns
from afterword.settings.lengths import LengthSettings
from afterword.settings.training import TrainSettings
from afterword.settings.types import NonEmpty

PAPER_ONLY = ("gamma", "tau", "cql_scale")


class OfflineSettings(TrainSettings):
    """The settings that ILQL and supervised training share."""

    title = "Offline training (ilql, sft)"
    defaults = {"prompts_per_step": 32}

    columns: ScoredColumns
    lengths: LengthSettings

    split_token: NonEmpty | None = None
    """Text up to and including this is the prompt, and is not trained on."""


class SupervisedSettings(OfflineSettings):
    """The settings of supervised training."""

    summary = "Supervised training on written samples, or on the best of them"

    best_fraction: float = Field(1.0, gt=0, le=1)
    """sft: train on this share of the rows, the best scored, and on any that tie with them."""


class QSettings(Settings):
    """ILQL's heads and their loss."""

    title = "ILQL"

    ilql_variant: Literal["embedding", "paper"] | None = None
    """The Q heads and their loss. By default `embedding`, which learns from a few hundred rows; or
    `paper` if gamma, tau or cql_scale is given, or the vocabulary is within the model's width."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount per token."""
    tau: float = Field(0.7, gt=0, lt=1)
    """The expectile of Q that V learns; nearer 1 is nearer the best action."""
    cql_scale: NonNegativeFloat = 0.1
    """The weight of the conservative term, which lowers Q for tokens that were not seen."""
    awac_scale: NonNegativeFloat = 1.0
    """The weight of the cloning term."""
    awac_beta: NonNegativeFloat = 0.0
    """Cloning weighs a token by exp(this x its advantage), up to 100."""
    q_heads: int = Field(2, ge=1, le=2)
    """Two heads, of which the lower counts, or one."""
    head_width: PositiveInt | None = None
    """The heads' inner width. By default 128; in the paper's variant, twice the model's."""
    target_every: PositiveInt = 1
    """Steps between moves of the target heads."""
    target_alpha: float | None = Field(None, gt=0, le=1)
    """The online heads' share in each move. By default 0.1, or more in a very short run."""
    value_lr: NonNegativeFloat = 3e-4
    """The learning rate of the heads."""

    def unused(self) -> dict[str, str]:
        return needs(self.ilql_variant != "embedding", "the ilql_variant 'paper'", *PAPER_ONLY)


class ILQLSettings(OfflineSettings):
    """The settings of ILQL."""

    summary = "Implicit Language Q-Learning, from scored text (arXiv 2206.11871)"
    defaults = {**OfflineSettings.defaults, "truncate": "left"}

    ilql: QSettings
