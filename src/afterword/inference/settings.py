"""The settings of `eval`, `generate`, `serve` and `export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, Json, PositiveInt

from afterword.settings.base import NonEmpty, OneOrMore, Settings, Source, needs
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings, SavePrecision
from afterword.settings.reward import TaskSettings
from afterword.settings.sampling import DrawSettings, LengthSettings, SamplingSettings


class GuidanceSettings(DrawSettings):
    """Decoding"""

    guidance: Annotated[list[float], OneOrMore] | None = None
    """For an ILQL run: the weight of the advantage, by default 1, with top_k 20. 0 is the cloned
    policy. `eval` takes several, and prints a line for each."""
    forbidden_pairs: list[tuple[int, int]] | Json[list[tuple[int, int]]] = []
    """Pairs of token ids, [[previous, next], ...], that are never sampled."""


class DecodingSettings(GuidanceSettings):
    """Decoding"""

    samples: PositiveInt = 1
    """Completions for each prompt. `eval` then adds pass@K for each K up to this."""


class EvalSettings(DecodingSettings, TaskSettings, SamplingSettings, DataSettings, ModelSettings):
    """Evaluation"""

    against: Source = None
    """Score this model too, in the same way, and add the difference from it, paired by prompt."""
    save_samples: Path | None = None
    """Write every scored sample to this JSON Lines file."""
    pass_reward: float = 1.0
    """For pass@K: the least reward with which a sample passes."""
    memory_control: Literal["intact", "wiped", "shuffled"] | None = None
    """For `eval` of a memory run: just before each question, leave the memory, empty it, or give
    it another episode's."""

    def unused(self) -> dict[str, str]:
        counts_passes = "samples" in self.model_fields_set
        return super().unused() | needs(counts_passes, "samples", "pass_reward")


class GenerateSettings(DecodingSettings, SamplingSettings, DataSettings, ModelSettings):
    """Prompts"""

    data: Source = None
    """A file or Hub data set of prompts."""
    prompt: Annotated[list[Any], OneOrMore] | None = None
    """A prompt, in place of data. Repeat it for several."""

    def unused(self) -> dict[str, str]:
        return super().unused() | needs(self.data is not None, "data", "header", "prompt_column")


class ServeSettings(GuidanceSettings, LengthSettings, ModelSettings):
    """Serving"""

    system_prompt: str | None = None
    """A system message for calls that have none. By default that of the model's run."""
    host: NonEmpty = "127.0.0.1"
    """The address to listen on. Any but loopback needs api_key."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    api_key: NonEmpty | None = None
    """The key that calls must carry. By default AFTERWORD_API_KEY, if that is set."""


class ExportSettings(Settings):
    """Export"""

    model: Source
    """A run, its `best`, any of its checkpoints, or a model."""
    out: Path
    """The folder to write, which must be new or empty."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, and not the merged model."""
    save_precision: SavePrecision | None = None
    """The precision of the merged weights. By default none of the update is rounded away."""
    scores: Annotated[list[Path], OneOrMore] = []
    """Files of what `afterword eval` printed for this model, to show in its card."""

    def unused(self) -> dict[str, str]:
        return needs(not self.adapter, "a merged model, not an adapter", "save_precision")
