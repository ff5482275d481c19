"""The settings of the optimiser, and of LoRA."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from afterword.settings.base import Settings, needs
from afterword.settings.types import OneOrMore

STEERED_SHARE = 0.1  # of supervised training's rate, at which a steered lr starts


class OptimizerSettings(Settings):
    """AdamW, and its learning rate."""

    title = "Optimiser (AdamW)"

    lr: NonNegativeFloat | Literal["auto"] = "auto"
    """The learning rate. The policy-gradient methods and KLPO steer `auto` by the KL of each
    update; the others choose it by the model's width. In Memory RL it is 1e-3."""
    step_kl: PositiveFloat = 0.01
    """The KL per token that a step with a steered lr aims at, as a multiple of the squared
    entropy, which counts as at least 0.45. Four times as much is about twice the learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from 0."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, not to biases and norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient norm to this. 0 switches clipping off."""

    def unused(self) -> dict[str, str]:
        return needs(self.lr == "auto", "lr auto", "step_kl")


class LoraSettings(Settings):
    """The adapters that train in place of the model's own weights."""

    title = "LoRA"

    lora_rank: NonNegativeInt = 0
    """The rank of LoRA adapters. 0 trains all weights."""
    lora_alpha: PositiveFloat | None = None
    """Adapters are scaled by alpha / rank. By default twice the rank."""
    lora_targets: Annotated[list[str], OneOrMore] = ["all-linear"]
    """Names of the layers that get adapters."""
    train_tower: bool = False
    """Train the vision tower too: in full, or by adapters of its own. Each picture is then read
    again after every update."""

    def unused(self) -> dict[str, str]:
        return needs(self.lora_rank, "a lora_rank", "lora_alpha", "lora_targets")
