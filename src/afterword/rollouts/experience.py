"""From scored samples to experience: tokens, actions and returns."""

import logging
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, Literal

import torch

from afterword.data.scored import Sample
from afterword.errors import UsageError
from afterword.objectives import standardised_returns
from afterword.policy.stream import Ids
from afterword.policy.text import Codec
from afterword.rollouts.segments import text_segments
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experience:
    """One sample. At position `action_indices[k]` the action taken is the token `actions[k]`."""

    ids: list[int]
    action_indices: list[int]
    actions: list[int]
    state_indices: list[int]  # the action indices, then the last position
    continues: list[int]  # per state: 1, and 0 for the last
    rewards: list[float]  # per action: 0, and the standardised score for the last
    cut: bool  # by the length limit


@dataclass(frozen=True)
class Encoding:
    codec: Codec
    max_length: int | None = None
    truncate: Literal["right", "left"] = "right"
    split_token: str | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)


class Experiences:
    """Many samples in a few flat arrays, so that a million take little more than their tokens."""

    def __init__(self, samples: Sequence[Sample], encoding: Encoding, where: Callable[[int], str]):
        self.encoding = encoding
        self._ids, self._is_output, self._offsets = array("i"), bytearray(), array("q", [0])
        self.cut = bytearray()
        self.rows = array("q", (sample.row for sample in samples))
        self.scores = [sample.reward for sample in samples]
        for sample, segments in zip(samples, self._encoded(samples, where), strict=True):
            self._add(segments, sample.cut_off, where(sample.row))
        known = torch.tensor([score or 0.0 for score in self.scores], dtype=torch.float64)
        self.returns = standardised_returns(known).tolist()

    def __len__(self) -> int:
        return len(self.cut)

    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self._offsets)]

    def tokens(self, index: int) -> tuple[list[int], bytearray]:
        """The ids, and which of them are outputs."""
        span = slice(self._offsets[index], self._offsets[index + 1])
        return self._ids[span].tolist(), self._is_output[span]

    def experience(self, index: int) -> Experience:
        ids, is_output = self.tokens(index)
        places = [place - 1 for place, flag in enumerate(is_output) if flag]
        return Experience(
            ids=ids,
            action_indices=places,
            actions=[ids[place + 1] for place in places],
            state_indices=[*places, len(ids) - 1],
            continues=[1] * len(places) + [0],
            rewards=[0.0] * (len(places) - 1) + [self.returns[index]],
            cut=bool(self.cut[index]),
        )

    def trajectory(self, index: int) -> Trajectory:
        ids, is_output = self.tokens(index)
        first, end = is_output.index(1), is_output.rindex(1) + 1
        return Trajectory(
            prompt_ids=tuple(ids[:first]),
            response_ids=tuple(ids[first:end]),
            is_action=tuple(map(bool, is_output[first:end])),
            finish="eos" if ids[end - 1] in self.encoding.codec.eos_ids else "length",
            reward=self.returns[index],
            reward_parts={"score": self.scores[index]},
            row=self.rows[index],
        )

    def warn_if_flat(self) -> None:
        if not any(self.returns):
            log.warning("The scores do not vary, so every return is 0 and only cloning can learn.")

    def _encoded(
        self, samples: Iterable[Sample], where: Callable[[int], str]
    ) -> Iterator[list[Ids]]:
        codec, remaining = self.encoding.codec, iter(samples)
        options = codec, self.encoding.split_token, self.encoding.template_arguments
        while chunk := list(islice(remaining, 4096)):
            texts = [
                [] if _is_ids(s.content) else text_segments(s.content, *options, where(s.row))
                for s in chunk
            ]
            encoded = codec.encode([text for segments in texts for text in segments])
            for sample, segments in zip(chunk, texts, strict=True):
                if segments:
                    first, *rest = islice(encoded, len(segments))
                    yield [codec.opened(first), *rest]
                elif (
                    min(ids := tuple(map(int, sample.content))) >= 0 and max(ids) < codec.vocabulary
                ):
                    yield [ids[:1], ids[1:]]
                else:
                    raise UsageError(f"{where(sample.row)} has an id outside the vocabulary.")

    def _add(self, segments: list[Ids], cut_off: bool, where: str) -> None:
        codec, limit = self.encoding.codec, self.encoding.max_length or math.inf
        eos, last = codec.tokenizer.eos_token_id, segments[-1][-1:]
        if not cut_off and eos is not None and codec.eos_ids.isdisjoint(last):
            segments[-1] = (*segments[-1], eos)
        ids = [token for segment in segments for token in segment]
        is_output = [index % 2 for index, segment in enumerate(segments) for _ in segment]
        self.cut.append(len(ids) > limit)
        if len(ids) > limit:
            kept = (
                slice(int(limit)) if self.encoding.truncate == "right" else slice(-int(limit), None)
            )
            ids, is_output = ids[kept], is_output[kept]
            if is_output[0]:  # an action needs a token before it
                ids[0], is_output[0] = codec.opened(())[0], 0
        if not any(is_output):
            raise UsageError(
                f"{where} has no output token within max_length ({limit}). "
                "Raise max_length, or give --truncate left."
            )
        self._ids.extend(ids)
        self._is_output.extend(is_output)
        self._offsets.append(len(self._ids))


def _is_ids(content: Any) -> bool:
    return not isinstance(content, str) and isinstance(content[0], int)
