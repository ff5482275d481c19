"""The settings that choose a model and how it runs."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from afterword.settings.base import Settings, Source, needs

Precision = Literal["auto", "fp32", "bf16"]
FrozenPrecision = Literal["auto", "fp32", "bf16", "nf4"]
SavePrecision = Literal["fp32", "bf16"]


class ModelSettings(Settings):
    """Model"""

    model: Source
    """A Hub name, a model or adapter folder, a run folder or one of its checkpoints."""
    tokenizer: Source = None
    """The tokenizer, if not the model's own."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where the model runs. `auto` is a CUDA GPU if there is one, and otherwise the CPU."""
    precision: Precision = "auto"
    """The precision of matmuls. `auto` is bf16 where the hardware has it."""
    frozen_precision: FrozenPrecision = "auto"
    """How weights that do not train are stored; nf4 is 4 bits. `auto` is bf16 on a GPU that
    computes in it, and otherwise fp32; a LoRA run's base stays as that run held it. Weights
    that train are always float32."""
    max_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. It limits memory and, rounding aside, never changes the
    result. By default 1536 on a CPU and 8192 on a GPU, or twice the longest prompt; in training,
    fewer where the run would not fit."""
    kv_cache_gb: PositiveFloat | None = None
    """The most memory for sampling's KV cache. With too little, sequences wait or are read again.
    By default a quarter of the device's; in training, as the plan for memory chooses."""
    fast_path: bool = True
    """Use the fast paths. Switch off to run only the model's own forward, with no KV cache."""
    seed: NonNegativeInt = 0
    """The random seed of the data's order, the samples and new weights."""

    def unused(self) -> dict[str, str]:
        cache = needs(self.fast_path, "the fast path, which has the KV cache", "kv_cache_gb")
        return super().unused() | cache


class SaveSettings(Settings):
    """Model"""

    save_precision: SavePrecision | None = None
    """The precision of the saved model. By default fp32, as bf16 can round a small update away."""


def narrowest(*precisions: FrozenPrecision) -> FrozenPrecision:
    return min(precisions, key=["nf4", "bf16", "fp32"].index)
