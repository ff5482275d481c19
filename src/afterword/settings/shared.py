"""The settings that training shares with `eval`, `generate` and `data`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json, NonNegativeInt, PositiveFloat, PositiveInt

from afterword.settings.base import Column, OneOrMore, Settings, Source, needs

THINK_TAGS = (
    ("<think>", "</think>"),
    ("<redacted_thinking>", "</redacted_thinking>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|end|>"),  # gpt-oss
    ("[THINK]", "[/THINK]"),  # Mistral
)

Precision = Literal["auto", "fp32", "bf16"]
NonEmpty = Annotated[str, Field(min_length=1)]


def _pairs(tags: Any) -> Any:
    if isinstance(tags, str):
        tags = [tags]
    if not all(isinstance(tag, str) for tag in tags):
        return tags
    flat = [part.strip() for tag in tags for part in tag.split(",")]
    if len(flat) % 2:
        raise ValueError("give an opening and a closing tag for each pair")
    return list(zip(flat[::2], flat[1::2], strict=True))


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


class DataSettings(Settings):
    """Data"""

    data: Source
    """A JSON Lines, JSON, CSV, TSV, Parquet or text file; a FOLDER[@SPLIT] of them; or a Hub data
    set as OWNER/NAME[:CONFIG][@SPLIT]."""
    header: bool | None = None
    """Whether a CSV or TSV file starts with column names. Needed where it does not show that."""
    prompt_column: Column | None = None
    """The prompts' column: a name, or a position from 0. By default `prompt`, `instruction`,
    or a whole chat without its last reply."""
    chat: bool = False
    """Wrap plain prompts as user messages, in the model's chat template."""
    system_prompt: str | None = None
    """A system message for chat prompts that have none."""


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


class SamplingSettings(LengthSettings):
    """Sampling"""

    max_prompt_tokens: PositiveInt | None = None
    """The most tokens in a prompt. By default, what the model's context leaves."""
    long_prompts: Literal["refuse", "drop", "cut"] = "refuse"
    """What to do with a longer prompt. `cut` keeps its end."""


class RewardSettings(Settings):
    """Reward"""

    reward: Annotated[list[Source], OneOrMore] = []
    """FILE.py:FUNCTION, MODULE:FUNCTION, model:NAME[:LABEL], math, exact or regex:PATTERN.
    Repeat it for a weighted sum."""
    reward_weights: Annotated[list[float], OneOrMore] | None = None
    """One weight for each reward. By default all are 1."""
    answer_column: Column | None = None
    """The column that `math` and `exact` compare with. By default `answer`."""
    reward_timeout: PositiveFloat = 600.0
    """Seconds that one reward may take on one batch."""
    reward_workers: NonNegativeInt = 0
    """Score in this many processes, which are killed at reward_timeout. 0 scores in this one."""
    think_tags: Annotated[list[tuple[NonEmpty, NonEmpty]], BeforeValidator(_pairs)] = list(
        THINK_TAGS
    )
    """The opening and closing tags of thinking spans, in pairs."""
    env: Source = None
    """An environment, as FILE.py:CLASS, for episodes of many turns. It can stand for a reward."""
    max_turns: PositiveInt = 8
    """The most actions in an episode, each of up to max_new_tokens."""
    max_episode_tokens: PositiveInt | None = None
    """An episode ends where its context could pass this. By default, the model's."""
    env_timeout: PositiveFloat = 60.0
    """Seconds that one call of an environment may take."""

    def unused(self) -> dict[str, str]:
        compares = any(reward in ("math", "exact") for reward in self.reward)
        episodes = needs(
            self.env is not None, "env", "max_turns", "max_episode_tokens", "env_timeout"
        )
        return (
            super().unused()
            | episodes
            | needs(compares, "the reward 'math' or 'exact'", "answer_column")
        )


class DrawSettings(Settings):
    """Decoding"""

    temperature: float = Field(1.0, ge=0)
    """0 is greedy."""
    top_k: PositiveInt | None = None
    """Sample from this many likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""


class DecodingSettings(DrawSettings):
    """Decoding"""

    samples: PositiveInt = 1
    """Completions for each prompt."""
    guidance: Annotated[list[float], OneOrMore] | None = None
    """For an ILQL run: the weight of the advantage, by default 1, with top_k 20. 0 is the cloned
    policy. `eval` takes several, and prints a line for each."""
    forbidden_pairs: list[tuple[int, int]] | Json[list[tuple[int, int]]] = []
    """Pairs of token ids, [[previous, next], ...], that are never sampled."""


class EvalSettings(DecodingSettings, RewardSettings, SamplingSettings, DataSettings, ModelSettings):
    """Decoding"""

    memory_control: Literal["intact", "wiped", "shuffled"] | None = None
    """For `eval` of a memory run: just before each question, leave the memory, empty it, or give
    it another episode's."""


class ChatSettings(DrawSettings, LengthSettings, ModelSettings):
    """Prompts"""

    system_prompt: str | None = None
    """A system message for every turn."""


class GenerateSettings(DecodingSettings, SamplingSettings, DataSettings, ModelSettings):
    """Prompts"""

    data: Source = None
    """A file or Hub data set of prompts."""
    prompt: Annotated[list[Any], OneOrMore] | None = None
    """A prompt, in place of data. Repeat it for several."""

    def unused(self) -> dict[str, str]:
        return needs(self.data is not None, "data", "header", "prompt_column")
