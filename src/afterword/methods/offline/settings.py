"""The settings of training from written samples: ILQL and supervised."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from afterword.settings.base import NonEmpty, needs
from afterword.settings.data import ScoredDataSettings
from afterword.settings.run import TrainSettings
from afterword.settings.sampling import TemplateSettings

PAPER_ONLY = ("gamma", "tau", "cql_scale")


class OfflineSettings(ScoredDataSettings, TemplateSettings, TrainSettings):
    """Offline training (ilql, sft)"""

    prompts_per_step: PositiveInt = 32
    """Samples in a batch, over all processes."""
    split_token: NonEmpty | None = None
    """Text up to and including this is the prompt, and is not trained on."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in a sample. By default the model's context."""
    truncate: Literal["right", "left"] = "right"
    """The side on which a longer sample is cut. For ilql and reward_model, by default `left`."""

    def unused(self) -> dict[str, str]:
        samples = "an algorithm that samples", "kv_cache_gb", "gather_for_sampling"
        return super().unused() | needs(False, *samples)


class SupervisedSettings(OfflineSettings):
    """Offline training (ilql, sft)"""

    title = "Supervised training on written samples, or on the best of them"

    best_fraction: float = Field(1.0, gt=0, le=1)
    """sft: train on this share of the rows, the best scored, and on any that tie with them."""


class ILQLSettings(OfflineSettings):
    """ILQL"""

    title = "Implicit Language Q-Learning, from scored text (arXiv 2206.11871)"

    truncate: Literal["right", "left"] = "left"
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
        paper = needs(self.ilql_variant != "embedding", "the ilql_variant 'paper'", *PAPER_ONLY)
        return super().unused() | paper
