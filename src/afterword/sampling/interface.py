"""What a caller asks of a sampler."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from afterword.chat.codec import Codec, Ids
from afterword.errors import UsageError
from afterword.settings.sampling import SamplingSettings
from afterword.trajectory import SamplerRecord, Trajectory


class Recorder(Protocol):
    """Keeps something of the sampler's distribution at each token, for a method that needs it."""

    @property
    def draws(self) -> int:
        """How many uniform numbers it needs for each token."""

    def at_token(
        self, logits: Tensor, hidden: Tensor | None, uniforms: Tensor
    ) -> dict[str, Tensor]:
        """Return tensors with one entry for each unfinished sequence."""

    def record(self, tokens: Sequence[dict[str, Tensor]], vocabulary: int) -> SamplerRecord:
        """Join one sequence's entries."""


@dataclass(frozen=True)
class SampleRequest:
    """One completion to be sampled."""

    prompt_ids: Ids
    seed: tuple[int, ...]  # alone decides this sample's random numbers
    name: str = "A request"  # in a refusal
    group: int = 0  # requests that share tokens have the same, and so go to the same server

    def later(self, prompt_ids: Ids, turn: int) -> "SampleRequest":
        """Return the request for one turn of the episode that this one begins."""
        return replace(self, prompt_ids=prompt_ids, seed=(*self.seed, turn))

    def check_fits(self, sampling: "SamplingParams", context: int | None) -> None:
        """Refuse a request that is empty, or that could pass the model's context."""
        length, limit = len(self.prompt_ids), sampling.max_new_tokens
        if not length or limit < 1:
            raise UsageError(f"{self.name} has no prompt, or no new tokens.")
        if context and length + limit > context:
            raise UsageError(
                f"{self.name} has {length:,} tokens and may add {limit:,}, and the model's context "
                f"holds {context:,}. Shorten it, or ask for fewer new tokens."
            )


@dataclass(frozen=True)
class ConditionalStop:
    """Strings that end a completion only if `applies` is true of its text so far."""

    strings: tuple[str, ...]
    applies: Callable[[str], bool]


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are drawn, and when it ends."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()
    guide: Callable[[Tensor, Tensor], Tensor] | None = None  # logits and hidden states to logits
    forbidden: Mapping[int, list[int]] = field(default_factory=dict)  # by the previous token
    recorder: Recorder | None = None
    conditional_stop: ConditionalStop | None = None
    # From one sequence's logits, and the tokens that it has drawn, to logits.
    adjust: Callable[[Tensor, list[int]], Tensor] | None = None
    # Is given each token as it is drawn, on the sampler's thread.
    on_token: Callable[[int], None] | None = None

    def has_ended(self, codec: Codec, prompt_ids: Ids, ids: Sequence[int]) -> bool:
        """Check whether a completion ends with the last of these tokens."""
        if codec.has_ended(ids, self.stop):
            return True
        stop = self.conditional_stop
        if stop is None or not codec.has_ended(ids, stop.strings):
            return False
        return stop.applies(codec.completion(prompt_ids, tuple(ids)))

    @classmethod
    def of(cls, settings: SamplingSettings) -> "SamplingParams":
        limits = settings.top_k, settings.top_p, tuple(settings.stop)
        return cls(settings.max_new_tokens, settings.temperature, *limits)


class Sampler(Protocol):
    """Answers requests one at a time. Any thread may submit, and one thread does the work."""

    is_remote: bool  # it samples elsewhere, whether or not anyone is in `wait`
    busy_seconds: float  # that it has spent sampling on its callers' threads

    def submit(self, request: SampleRequest, sampling: SamplingParams) -> Future[Trajectory]:
        """Queue a request. Its future may be cancelled, and fails alone if it is refused."""

    def serving(self) -> AbstractContextManager[None]:
        """Promise not to change the weights, so that later requests reuse earlier ones' tokens.

        The weights may change between two such stretches. Requests that are running then go on.
        """

    def wait(self, futures: Collection[Future[Any]], seconds: float | None = None) -> None:
        """Within `serving`, sample until one of these is done, or for at most `seconds`.

        They may be any futures, such as a tool's.
        """

    def sample(
        self, requests: Sequence[SampleRequest], sampling: SamplingParams
    ) -> list[Trajectory]:
        """Submit all the requests, and return their trajectories in order."""
