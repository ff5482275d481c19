"""The settings that choose a model and how it runs."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from afterword.settings.base import Settings, Source

Precision = Literal["auto", "fp32", "bf16"]


class ModelSettings(Settings):
    """Model"""

    model: Source
    """A Hub name, a model folder or a run folder."""
    tokenizer: Source = None
    """The tokenizer, if not the model's own."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where the model runs."""
    precision: Precision = "auto"
    """Of matrix products; weights stay float32. `auto` is bf16 where the hardware has it."""
    max_batch_tokens: PositiveInt | None = None
    """Tokens in one pass. It limits memory and, rounding aside, never changes the result. By
    default 1536 on a CPU and 8192 on a GPU, or twice the longest prompt."""
    fast_path: bool = True
    """Switch off to run only the model's own forward, with no cache."""
    seed: NonNegativeInt = 0
    """Decides the order of the data, the samples and new weights."""
