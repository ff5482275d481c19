"""The settings of `eval`, `generate`, `serve` and `export`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, Json, PositiveInt

from afterword.errors import UsageError
from afterword.settings.base import Settings, all_but, needs
from afterword.settings.data import DataSettings
from afterword.settings.episodes import EpisodeSettings
from afterword.settings.judge import checked_url
from afterword.settings.model import ModelSettings, SavePrecision
from afterword.settings.reward import RewardSettings
from afterword.settings.sampling import SamplingSettings, ThinkingSettings
from afterword.settings.tasks import WithTasks
from afterword.settings.types import NameOrObject, NonEmpty, OneOrMore

EVAL_KEY_VARIABLE = "AFTERWORD_EVAL_API_KEY"


class GuidanceSettings(Settings):
    """What steers sampling, besides the model's own distribution."""

    title = "Decoding"

    guidance: Annotated[list[float], OneOrMore] | None = None
    """For an ILQL run: the weight of the advantage, by default 1, with top_k 20. 0 is the cloned
    policy. `eval` takes several, and prints a line for each."""
    forbidden_pairs: list[tuple[int, int]] | Json[list[tuple[int, int]]] = []
    """Pairs of token ids, [[previous, next], ...], that are never sampled."""


class RemoteSettings(Settings):
    """The server whose model `eval` scores."""

    title = "Evaluation"

    url: Annotated[str, AfterValidator(lambda x: checked_url(x, EVAL_KEY_VARIABLE))] | None = None
    """For `eval`: the base URL of an OpenAI-compatible API, at which `model` is the model's name.
    Its key is read from AFTERWORD_EVAL_API_KEY. Only OpenAI's own host is sent OPENAI_API_KEY."""
    concurrency: PositiveInt = 16
    """The most requests that are open to that URL at once."""

    def unused(self) -> dict[str, str]:
        return needs(self.url, "url", "concurrency")


class EvalSettings(WithTasks):
    """The settings of `eval`."""

    title = "Evaluation"
    required, without = ("data",), ("think_unclosed",)

    policy: ModelSettings
    inputs: DataSettings
    sampling: SamplingSettings
    guided: GuidanceSettings
    thinking: ThinkingSettings
    rewards: RewardSettings
    episodes: EpisodeSettings
    remote: RemoteSettings

    samples: PositiveInt = 1
    """Completions for each prompt. `eval` then adds pass@K for each K up to this."""
    against: NameOrObject = None
    """Score this model too, in the same way, and add the difference from it, paired by prompt."""
    save_samples: Path | None = None
    """Write every scored sample to this JSON Lines file."""
    pass_reward: float = 1.0
    """For pass@K: the least reward with which a sample passes."""
    memory_control: Literal["intact", "wiped", "shuffled"] | None = None
    """For `eval` of a memory run: just before each question, leave the memory, empty it, or give
    it another episode's."""

    def unused(self) -> dict[str, str]:
        return (
            self.inputs.unused_header()
            | self.episodes.unused_beside(self.rewards)
            | needs(self.was_given("samples"), "samples", "pass_reward")
            | (self._unused_by_server() if self.remote.url else {})
        )

    def check(self) -> None:
        if self.remote.url and not isinstance(self.policy.model, str):
            raise UsageError("With url, model is the model's name at that server.")

    def _unused_by_server(self) -> dict[str, str]:
        """List what OpenAI's API has no field for, and what only a model of our own has."""
        unsent = "top_k", "guidance", "forbidden_pairs", "chat_template_kwargs", "memory_control"
        on_ids = "max_prompt_tokens", "long_prompts", "max_episode_tokens"
        here = "a model that afterword runs, and not one behind url"
        of_model = all_but(ModelSettings, "model", "device", "seed")
        ways = "env", "environment_factory", "agent", "agent_command"
        never = dict.fromkeys((*unsent, *on_ids, *ways), here)
        return never | needs(self.against is not None, here, *of_model)


class GenerateSettings(Settings):
    """The settings of `generate`."""

    title = "Prompts"

    policy: ModelSettings
    inputs: DataSettings
    sampling: SamplingSettings
    guided: GuidanceSettings

    prompt: Annotated[list[Any], OneOrMore] | None = None
    """A prompt, in place of data. Repeat it for several."""
    samples: PositiveInt = 1
    """Completions for each prompt. `eval` then adds pass@K for each K up to this."""

    def unused(self) -> dict[str, str]:
        of_data = needs(self.inputs.data is not None, "data", "header", "prompt_column")
        return self.inputs.unused_header() | of_data


class ServeSettings(Settings):
    """The settings of `serve`."""

    title = "Serving"
    without = ("data", "header", "prompt_column", "chat", "max_prompt_tokens", "long_prompts")

    policy: ModelSettings
    inputs: DataSettings
    sampling: SamplingSettings
    guided: GuidanceSettings

    host: NonEmpty = "127.0.0.1"
    """The address to listen on. Any but loopback needs api_key."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""
    api_key: NonEmpty | None = None
    """The key that calls must carry. By default AFTERWORD_API_KEY, if that is set."""


class ExportSettings(Settings):
    """The settings of `export`."""

    title = "Export"

    model: NameOrObject
    """A run, its `best`, any of its checkpoints, or a model."""
    out: Path
    """The folder to write, which must be new or empty."""
    adapter: bool = False
    """Write a LoRA run's adapter alone, and not the merged model."""
    save_precision: SavePrecision | None = None
    """The precision of the merged weights. By default none of the update is rounded away."""
    ollama: bool = False
    """Also write a Modelfile, from which `ollama create` makes the model as it was trained."""
    chat: bool | None = None
    """Whether the Modelfile has the chat template. By default it has, unless the model has none or
    its run sampled from plain text."""
    scores: Annotated[list[Path], OneOrMore] = []
    """Files of what `afterword eval` printed for this model, to show in its card."""

    def implied(self) -> dict[str, Any]:
        # Ollama keeps bfloat16 as it is, and would round float32 to the nearest float16.
        return {"save_precision": self.save_precision or "bf16"} if self.ollama else {}

    def unused(self) -> dict[str, str]:
        merged = "a merged model, not an adapter"
        return (
            needs(not self.adapter, merged, "save_precision")
            | needs(not (self.adapter and self.ollama), merged, "ollama")
            | needs(self.ollama, "ollama", "chat")
        )
