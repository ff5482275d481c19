"""The settings of a training run. Each method has a class, made of the sections that it uses."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from afterword import choices
from afterword.settings.base import OneOrMore, Settings, Source, needs
from afterword.settings.shared import DataSettings, ModelSettings, RewardSettings, SamplingSettings

Bound = PositiveFloat | Literal["none"] | None  # "none" switches off what the preset has on


class RunSettings(Settings):
    """Run"""

    out: Source
    """The run's folder, which must be new or empty."""
    algorithm: str = "dapo"
    """See `afterword algorithms`."""
    steps: PositiveInt = 100
    """Batches to train on."""
    shuffle: bool = True
    """Go through the data in a new order each time."""
    eval_data: Source = None
    """Held-out rows, scored before training, after it, and every eval_every steps."""
    eval_every: PositiveInt = 25
    """Steps between evaluations."""
    checkpoint_every: NonNegativeInt = 50
    """Steps between checkpoints; the last step writes one too. With 0, only a broken run does."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay."""
    resume: bool = False
    """Continue the run in `out`, or start it if it has no checkpoint yet."""
    trackers: Annotated[list[Literal["tensorboard", "wandb", "trackio", "none"]], OneOrMore] = [
        "tensorboard"
    ]
    """Where metrics go, besides metrics.jsonl."""
    report: bool = True
    """Keep report.html up to date."""
    quiet: bool = False
    """Print warnings only."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass: less memory, more time."""
    shard: bool = False
    """Under torchrun, divide the weights and the optimiser among the processes (FSDP2)."""
    gather_for_sampling: bool | None = None
    """With shard: gather the weights once per batch, not per token. By default, if they fit."""

    def unused(self) -> dict[str, str]:
        evaluates = needs(self.eval_data is not None, "eval_data", "eval_every")
        return super().unused() | evaluates | needs(self.shard, "shard", "gather_for_sampling")


class OptimizerSettings(Settings):
    """Optimiser (AdamW)"""

    lr: NonNegativeFloat | None = None
    """The learning rate. By default 1e-5, or 1e-4 with LoRA; in Memory RL, 1e-3."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0."""
    weight_decay: NonNegativeFloat = 0.0
    """Applied to matrices, not to biases and norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Longer gradients are scaled down to this. 0 switches clipping off."""
    lora_rank: NonNegativeInt = 0
    """The rank of LoRA adapters. 0 trains all weights."""
    lora_alpha: PositiveFloat | None = None
    """Adapters are scaled by alpha / rank. By default twice the rank."""
    lora_targets: Annotated[list[str], OneOrMore] = ["all-linear"]
    """Names of the layers that get adapters."""

    def unused(self) -> dict[str, str]:
        lora = needs(self.lora_rank, "a lora_rank", "lora_alpha", "lora_targets")
        return super().unused() | lora


class TrainSettings(OptimizerSettings, RunSettings, DataSettings, ModelSettings):
    @property
    def updates_per_step(self) -> int:
        """The most optimiser updates that one step makes."""
        return 1


class BatchSettings(RewardSettings, SamplingSettings):
    """Online training"""

    prompts_per_step: PositiveInt = 8
    """Prompts in a batch, over all processes. Offline it counts samples, by default 32."""
    group_size: PositiveInt = 8
    """Completions for each prompt."""
    temperature: float = Field(1.0, ge=0.01)
    """Of sampling, and of the log-probs that are trained."""
    overlong_buffer: NonNegativeInt = 0
    """DAPO's length penalty: over this many tokens before the limit, the reward falls by 1."""
    think_unclosed: Literal["auto", "inside", "outside"] = "auto"
    """Where a span that is never closed counts. `auto`: inside only if it was cut off."""


class OnlineSettings(BatchSettings, TrainSettings):
    """Online training"""

    eval_samples: PositiveInt = 1
    """Completions for each held-out prompt."""
    eval_temperature: NonNegativeFloat | None = None
    """By default that of training. 0 is greedy."""
    kl_coef: NonNegativeFloat | None = None
    """The weight of the KL towards the starting model. By default the algorithm's own."""
    think_kl_weight: NonNegativeFloat = 1.0
    """Multiplies the KL term inside thinking spans."""

    def unused(self) -> dict[str, str]:
        evaluates = self.eval_data is not None
        return super().unused() | needs(evaluates, "eval_data", "eval_samples", "eval_temperature")


class ObjectiveSettings(Settings):
    """Changes to the algorithm's objective (`afterword algorithms NAME` shows its values)"""

    advantage: choices.Advantage | None = None
    """How rewards become advantages."""
    normalize_advantages: bool | None = None
    """Divide by the group's std (advantage `group`), or whiten over tokens (the others)."""
    gamma: float | None = None
    """The discount per token, in GAE and ILQL."""
    lam: float | None = None
    """GAE's lambda."""
    ratio: choices.Ratio | None = None
    """The ratio of current to old probability."""
    surrogate: choices.Surrogate | None = None
    """The per-token loss."""
    clip_low: Bound = None
    """The ratio's lower bound is 1 - this."""
    clip_high: Bound = None
    """The ratio's upper bound is 1 + this."""
    dual_clip: Bound = None
    """Bounds the ratio where the advantage is negative."""
    importance_cap: Bound = None
    """Weight tokens by trainer over sampler probability, up to this."""
    importance_level: choices.Level | None = None
    """Whether that weight is per token or per completion."""
    aggregation: choices.Aggregation | None = None
    """How token losses become one number."""
    norm_len: PositiveInt | None = None
    """The divisor of `fixed_length`. By default max_new_tokens."""
    kl_estimator: choices.KLEstimator | None = None
    """The per-token estimate of the KL."""
    kl_placement: choices.KLPlacement | None = None
    """Where the KL term goes."""
    value_coef: float | None = None
    """The weight of the critic's loss."""
    value_clip: Bound = None
    """How far a value may move from its old one before its loss is clipped."""
    entropy_coef: float | None = None
    """The weight of the entropy bonus."""


class PolicyGradientSettings(ObjectiveSettings, OnlineSettings):
    """Policy gradient"""

    minibatches: PositiveInt = 1
    """Optimiser updates that a batch is split into."""
    update_epochs: PositiveInt = 1
    """Passes over each batch."""
    resample_tied: NonNegativeInt = 0
    """DAPO's dynamic sampling: up to this many more rounds replace groups whose rewards tie."""
    mask_truncated: bool = False
    """Leave completions that hit the token limit out of the loss."""
    kl_target: PositiveFloat | None = None
    """Adapt kl_coef so that the KL per completion approaches this."""
    value_lr: NonNegativeFloat | None = None
    """The learning rate of value heads, by default 3e-4; in PPO, that times 768 / the width."""
    loss: Source = None
    """Your own policy loss, as FILE.py:FUNCTION."""
    advantage_function: Source = None
    """Your own advantages, as FILE.py:FUNCTION."""

    @property
    def updates_per_step(self) -> int:
        return self.minibatches * self.update_epochs
