"""The token-level record that every method learns from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Finish = Literal["eos", "length"]


class Row(NamedTuple):
    """One token sequence that the model reads: a context, and the response that followed it."""

    prompt_ids: tuple[int, ...]
    response_ids: tuple[int, ...]
    is_action: tuple[bool, ...] = ()  # per response token; empty means all of them

    @property
    def action_offsets(self) -> Sequence[int]:
        """Return the actions' positions in the response."""
        offsets = range(len(self.response_ids))
        return list(compress(offsets, self.is_action)) if self.is_action else offsets


class Turn(NamedTuple):
    """One action of an episode: the response ids start:stop of one of its rows."""

    row: int
    start: int
    stop: int
    text: str
    finish: Finish


class Lease(NamedTuple):
    """An instance from an `environment_factory`, which an episode holds until it is scored."""

    instance: Any
    give_back: Callable[[Any], None]


@dataclass(frozen=True, kw_only=True)
class SamplerRecord:
    """What is kept of the sampler's distribution: tensors with one entry per action."""

    kind: str  # KLPO's "moment", "sparse", "hidden" or "dense"; or "top", for score centring
    tensors: dict[str, Tensor]
    vocabulary: int
    head: str = ""  # the fingerprint of the output head, for "moment" and "hidden"
    correction: str = ""  # that the ids were drawn for, for "sparse"


@dataclass(kw_only=True)
class Trajectory:
    """One episode, which counts once in its group. Ids are kept as sampled, never encoded again."""

    prompt_ids: tuple[int, ...]
    response_ids: tuple[int, ...]
    is_action: tuple[bool, ...] = ()  # per response token; empty means all of them
    earlier: tuple[Row, ...] = ()  # the episode's earlier rows, if its context was rewritten
    finish: Finish = "eos"  # a stop string counts as "eos"

    # What the sampler reported: one number per action, at its temperature.
    sampler_logprobs: tuple[float, ...] = ()
    sampler_entropies: tuple[float, ...] = ()
    sampler_versions: tuple[int, ...] = ()  # differ only if the weights changed meanwhile
    temperature: float = 1.0
    version: int = 0  # steps that the sampling weights had been trained for
    prefilled: int = 0  # tokens that the sampler read for it, other than by decoding
    record: SamplerRecord | None = None
    tokenizer: str = ""  # the fingerprint of the one whose ids these are, if an engine knows it

    reward: float | None = None  # None: nothing could score it, so it is left out of the update
    reward_parts: dict[str, float | None] = field(default_factory=dict)
    group: int = 0  # trajectories that share a baseline
    advantage: float | None = None  # the mean of its actions', once a learner has computed them

    # On held-out rows: the sum of `eval_reward`, and its parts. Nothing trains on them.
    check: float | None = None
    check_parts: dict[str, float | None] = field(default_factory=dict)

    # For rewards and people; training reads the ids.
    task: str = ""  # its task's name, in a run that has `tasks`
    row: int = 0  # its index in the data
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # of that row, once scored
    prompt: Any = ""  # text, or chat messages
    completion: str = ""
    turns: tuple[Turn, ...] = ()  # of an episode, as it is played; a store does not keep them
    messages: list[dict[str, Any]] = field(default_factory=list)  # what followed the prompt
    tools: list[Any] = field(default_factory=list)  # the schemas that its last call was shown
    notes: dict[str, Any] = field(default_factory=dict)  # logged by rewards
    environment: Lease | None = None

    # Of a stored rollout.
    name: str = ""
    digest: str = ""

    @property
    def rows(self) -> tuple[Row, ...]:
        return (*self.earlier, Row(self.prompt_ids, self.response_ids, self.is_action))

    @property
    def action_ids(self) -> tuple[int, ...]:
        if not self.is_action and not self.earlier:
            return self.response_ids
        return tuple(row.response_ids[offset] for row in self.rows for offset in row.action_offsets)


def rows_of(trajectories: Sequence[Trajectory]) -> list[Row]:
    """Return the trajectories' rows, in an order that keeps each episode's actions together."""
    return [row for trajectory in trajectories for row in trajectory.rows]


def action_mask(trajectories: Sequence[Trajectory]) -> Tensor:
    """Return a [B, T] mask: each trajectory's actions, side by side, then padding."""
    lengths = torch.tensor([len(trajectory.action_ids) for trajectory in trajectories])
    return torch.arange(int(lengths.max())) < lengths[:, None]


def padded(flat: Tensor, mask: Tensor) -> Tensor:
    """Lay out one value per action as [B, T], with 0 in the padding."""
    return flat.new_zeros(mask.shape).masked_scatter(mask.to(flat.device), flat)
