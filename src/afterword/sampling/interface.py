"""What a caller asks of a sampler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from afterword.model.packing import Ids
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
class Request:
    prompt_ids: Ids
    seed: tuple[int, ...]  # alone decides this sample's random numbers


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()
    guide: Callable[[Tensor], Tensor] | None = None  # from hidden states, a shift of the logits
    forbidden: Mapping[int, list[int]] = field(default_factory=dict)  # by the previous token
    recorder: Recorder | None = None

    @classmethod
    def of(cls, settings: Any) -> "Sampling":
        """Training's settings have no top_k and top_p."""
        top_k, top_p = (getattr(settings, name, None) for name in ("top_k", "top_p"))
        return cls(
            settings.max_new_tokens, settings.temperature, top_k, top_p, tuple(settings.stop)
        )


class Sampler(Protocol):
    """All that collection needs, so an inference server could stand behind it."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Trajectory]:
        """One trajectory per request, in order, with the sampler's log-probs and version."""
