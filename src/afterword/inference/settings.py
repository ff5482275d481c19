"""The settings of `eval` and `generate`."""

from typing import Annotated, Any, Literal

from pydantic import Json, PositiveInt

from afterword.settings.base import OneOrMore, Source, needs
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings
from afterword.settings.reward import TaskSettings
from afterword.settings.sampling import DrawSettings, SamplingSettings


class DecodingSettings(DrawSettings):
    """Decoding"""

    samples: PositiveInt = 1
    """Completions for each prompt."""
    guidance: Annotated[list[float], OneOrMore] | None = None
    """For an ILQL run: the weight of the advantage, by default 1, with top_k 20. 0 is the cloned
    policy. `eval` takes several, and prints a line for each."""
    forbidden_pairs: list[tuple[int, int]] | Json[list[tuple[int, int]]] = []
    """Pairs of token ids, [[previous, next], ...], that are never sampled."""


class EvalSettings(DecodingSettings, TaskSettings, SamplingSettings, DataSettings, ModelSettings):
    """Decoding"""

    memory_control: Literal["intact", "wiped", "shuffled"] | None = None
    """For `eval` of a memory run: just before each question, leave the memory, empty it, or give
    it another episode's."""


class GenerateSettings(DecodingSettings, SamplingSettings, DataSettings, ModelSettings):
    """Prompts"""

    data: Source = None
    """A file or Hub data set of prompts."""
    prompt: Annotated[list[Any], OneOrMore] | None = None
    """A prompt, in place of data. Repeat it for several."""

    def unused(self) -> dict[str, str]:
        return needs(self.data is not None, "data", "header", "prompt_column")
