"""The settings of drawing completions, and of finding the thinking in them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from afterword.errors import UsageError
from afterword.settings.base import Settings
from afterword.settings.types import NonEmpty, OneOrMore

_LEAST_TRAINED = 0.01  # temperature
THINK_TAGS = (
    ("<think>", "</think>"),
    ("<redacted_thinking>", "</redacted_thinking>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ("[THINK]", "[/THINK]"),  # Mistral
)


def _pairs(tags: Any) -> Any:
    if isinstance(tags, str):
        tags = [tags]
    if not all(isinstance(tag, str) for tag in tags):
        return tags
    flat = [part.strip() for tag in tags for part in tag.split(",")]
    if len(flat) % 2:
        raise ValueError("give an opening and a closing tag for each pair")
    return list(zip(flat[::2], flat[1::2], strict=True))


class SamplingSettings(Settings):
    """How completions are drawn, and how long they and their prompts may be."""

    title = "Sampling"

    max_new_tokens: PositiveInt = 256
    """The most tokens in a completion."""
    stop: Annotated[list[NonEmpty], OneOrMore] = []
    """Text that ends a completion, and is kept as its end."""
    temperature: float = Field(1.0, ge=0)
    """The temperature of sampling, and of the log-probs that are trained. Outside training, 0 is
    greedy."""
    top_k: PositiveInt | None = None
    """Outside training: sample from this many likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Outside training: sample from the fewest tokens that hold this much probability."""
    max_prompt_tokens: PositiveInt | None = None
    """The most tokens in a prompt. By default, what the model's context leaves."""
    long_prompts: Literal["refuse", "drop", "cut"] = "refuse"
    """What to do with a prompt over max_prompt_tokens. `cut` keeps its end."""

    def check_can_train(self) -> None:
        if self.temperature < _LEAST_TRAINED:
            raise UsageError(
                f"temperature cannot be {self.temperature:g}: in training it should be greater "
                f"than or equal to {_LEAST_TRAINED}."
            )


class ThinkingSettings(Settings):
    """Where a completion's thinking spans are."""

    title = "Sampling"

    think_tags: Annotated[list[tuple[NonEmpty, NonEmpty]], BeforeValidator(_pairs)] = list(
        THINK_TAGS
    )
    """The opening and closing tags of thinking spans, in pairs."""
    think_unclosed: Literal["auto", "inside", "outside"] = "auto"
    """Whether an unclosed thinking span counts as thinking. `auto`: only if it was cut off."""
