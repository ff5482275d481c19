"""The settings of chat templates, lengths and decoding."""

from typing import Annotated, Any, Literal

from pydantic import Field, Json, PositiveInt

from afterword.settings.base import NonEmpty, OneOrMore, Settings

# A run's way of making prompts, which goes with its model to every command that uses it.
PROMPTING = ("chat", "system_prompt", "chat_template_kwargs", "stop")


class TemplateSettings(Settings):
    """Chat template"""

    chat_template_kwargs: dict[str, Any] | Json[dict[str, Any]] = {}
    """Arguments for the chat template, as JSON: {"enable_thinking": false}."""


class LengthSettings(TemplateSettings):
    """Sampling"""

    max_new_tokens: PositiveInt = 256
    """The most tokens in a completion."""
    stop: Annotated[list[NonEmpty], OneOrMore] = []
    """Text that ends a completion, and is kept as its end."""


class LimitSettings(LengthSettings):
    """Sampling"""

    max_prompt_tokens: PositiveInt | None = None
    """The most tokens in a prompt. By default, what the model's context leaves."""


class SamplingSettings(LimitSettings):
    """Sampling"""

    long_prompts: Literal["refuse", "drop", "cut"] = "refuse"
    """What to do with a prompt over max_prompt_tokens. `cut` keeps its end."""


class DrawSettings(Settings):
    """Decoding"""

    temperature: float = Field(1.0, ge=0)
    """The sampling temperature. 0 is greedy."""
    top_k: PositiveInt | None = None
    """Sample from this many likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
