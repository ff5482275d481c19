"""From scored samples to experience: tokens, actions and returns."""

import logging
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch

from afterword.chat.pictures.ids import PictureNumbers, check_cut
from afterword.chat.renderer import Renderer, Segments
from afterword.data.samples import Sample
from afterword.errors import UsageError
from afterword.methods.common.segments import encode_samples
from afterword.objectives import standardised_returns
from afterword.trajectory import Row, Trajectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experience:
    """One row of a sample. At `action_indices[k]` the action taken is the token `actions[k]`.

    A chat has several rows if its template rewrites earlier turns. All but its last row end with
    `continues` 1 and no reward.
    """

    ids: list[int]
    action_indices: list[int]
    actions: list[int]
    state_indices: list[int]  # the action indices, then the last position
    continues: list[int]  # per state: 1, and 0 for the last
    rewards: list[float]  # per action: 0, and the standardised score for the last
    cut: bool  # by the length limit


@dataclass(frozen=True)
class SampleFormat:
    """How samples are rendered, split and truncated."""

    renderer: Renderer
    max_length: int | None = None
    truncate: Literal["right", "left"] = "right"
    split_token: str | None = None


class Experiences:
    """Encoded samples in flat arrays, so that a million take little more than their tokens."""

    def __init__(
        self,
        samples: Sequence[Sample],
        encoding: SampleFormat,
        where: Callable[[int], str],
        scale: "Experiences | None" = None,
    ) -> None:
        """Encode samples. Scores are standardised by those in `scale`, or else by their own."""
        self.encoding, self.codec = encoding, encoding.renderer.codec
        self._ids, self._is_output = array("i"), bytearray()
        self._pictures = PictureNumbers()
        self._offsets, self._first_rows = array("q", [0]), array("q", [0])
        self.cut = bytearray()
        self.data_rows = array("q", (sample.row for sample in samples))
        self.scores = [sample.reward for sample in samples]
        encoded = encode_samples(samples, encoding.renderer, encoding.split_token, where)
        for sample, rows in zip(samples, encoded, strict=True):
            self._add(rows, where(sample.row))
        self._known = torch.tensor([score or 0.0 for score in self.scores], dtype=torch.float64)
        if scale is None:
            returns = standardised_returns(self._known)
        elif any(scale.returns):
            returns = (self._known - scale._known.mean()) / scale._known.std()
        else:
            returns = torch.zeros_like(self._known)
        self.returns: list[float] = returns.tolist()

    def __len__(self) -> int:
        return len(self.cut)

    def lengths(self) -> list[int]:
        """Return each sample's length in tokens, over all its rows."""
        return [self._offsets[b] - self._offsets[a] for a, b in pairwise(self._first_rows)]

    def action_lengths(self) -> list[int]:
        """Return each sample's number of output tokens."""
        spans = ((self._offsets[a], self._offsets[b]) for a, b in pairwise(self._first_rows))
        return [self._is_output.count(1, *span) for span in spans]

    def action_counts(self, vocabulary: int) -> torch.Tensor:
        """Count how often each id is an action."""
        ids = torch.frombuffer(self._ids, dtype=torch.int32)
        return ids[torch.frombuffer(self._is_output, dtype=torch.bool)].bincount(None, vocabulary)

    def tokens(self, index: int) -> Iterator[tuple[list[int], bytearray]]:
        """Yield each row of a sample: its ids, and which of them are outputs."""
        for row in range(self._first_rows[index], self._first_rows[index + 1]):
            span = slice(self._offsets[row], self._offsets[row + 1])
            yield self._pictures.unpacked(self._ids[span].tolist()), self._is_output[span]

    def experiences(self, index: int) -> Iterator[Experience]:
        rows = list(self.tokens(index))
        for number, (ids, is_output) in enumerate(rows, 1):
            places = [place - 1 for place, flag in enumerate(is_output) if flag]
            goes_on = number < len(rows)
            yield Experience(
                ids=ids,
                action_indices=places,
                actions=[ids[place + 1] for place in places],
                state_indices=[*places, len(ids) - 1],
                continues=[1] * len(places) + [int(goes_on)],
                rewards=[0.0] * (len(places) - 1) + [0.0 if goes_on else self.returns[index]],
                cut=bool(self.cut[index]),
            )

    def trajectory(self, index: int) -> Trajectory:
        rows = []
        for ids, is_output in self.tokens(index):
            first, end = is_output.index(1), is_output.rindex(1) + 1
            flags = tuple(map(bool, is_output[first:end]))
            rows.append(Row(tuple(ids[:first]), tuple(ids[first:end]), flags))
        return Trajectory(
            **rows[-1]._asdict(),
            earlier=tuple(rows[:-1]),
            finish="eos" if rows[-1].response_ids[-1] in self.codec.eos_ids else "length",
            reward=self.returns[index],
            reward_parts={"score": self.scores[index]},
            row=self.data_rows[index],
        )

    def warn_if_flat(self) -> None:
        if not any(self.returns):
            log.warning("The scores do not vary, so every return is 0 and only cloning can learn.")

    def _add(self, rows: list[Segments], where: str) -> None:
        limit, was_cut = self.encoding.max_length or math.inf, False
        for segments in rows:
            ids = [token for segment in segments for token in segment]
            is_output = [index % 2 for index, segment in enumerate(segments) for _ in segment]
            if len(ids) > limit:
                keeps_start, was_cut = self.encoding.truncate == "right", True
                kept = slice(int(limit)) if keeps_start else slice(-int(limit), None)
                lost = ids[int(limit) :] if keeps_start else ids[: -int(limit)]
                check_cut(lost, where, "max_length")
                ids, is_output = ids[kept], is_output[kept]
                if is_output[0]:  # an action needs a token before it
                    ids[0], is_output[0] = self.codec.opened(())[0], 0
            if any(is_output):
                self._ids.extend(self._pictures.packed(ids))
                self._is_output.extend(is_output)
                self._offsets.append(len(self._ids))
        if len(self._offsets) - 1 == self._first_rows[-1]:
            raise UsageError(
                f"{where} has no output token within max_length ({limit}). "
                "Raise max_length, or give --truncate left."
            )
        self._first_rows.append(len(self._offsets) - 1)
        self.cut.append(was_cut)
