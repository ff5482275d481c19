"""Find thinking spans in the text of the ids that were sampled. Nothing is encoded again."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from afterword._support.spans import Span, Tags, any_of, find_spans
from afterword.chat.pictures.picture import without_pictures
from afterword.errors import UsageError
from afterword.settings.sampling import THINK_TAGS
from afterword.trajectory import Trajectory

Unclosed = Literal["auto", "inside", "outside"]

_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # how part of a character's bytes decodes
_LONGEST_UNIT = 8  # tokens; bytes that have formed no whole character by then never will
_ROLE_LABEL = r"<\|\w+\|>|^[ #]*(?i:system|user|human|assistant|ai|model)\s*:"
_ANSWER_HEADER = re.compile(r"(<\|start\|>assistant)?<\|channel\|>final<\|message\|>")  # gpt-oss's


@dataclass(frozen=True)
class Marks:
    """Which tokens are inside thinking spans, with counts of all spans and of unclosed ones."""

    inside: list[bool]  # per token
    spans: int
    left_open: int


class Thinking:
    """A finder of thinking spans, for one tokenizer and one set of tags."""

    def __init__(self, tokenizer: Any, tags: Tags = THINK_TAGS, unclosed: str = "auto") -> None:
        if unclosed not in ("auto", "inside", "outside"):
            raise UsageError(f"unclosed must be 'auto', 'inside' or 'outside'; found {unclosed!r}.")
        if not tags or any(isinstance(p, str) or len(p) != 2 or not all(p) for p in tags):
            raise UsageError(f"tags must be a list of (open, close) pairs; found {tags!r}.")
        self.tokenizer, self.tags, self.unclosed = tokenizer, tags, unclosed
        self._opener = re.compile(any_of(dict(tags)))
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        markers = {token.content for token in added if token.special}
        markers -= {tag for pair in tags for tag in pair}
        # An opening tag may be made of markers, and starts no turn.
        turn = "|".join(filter(None, [any_of(markers), _ROLE_LABEL]))
        self._turn = re.compile(f"(?P<tag>{self._opener.pattern})|{turn}", re.M)
        self._piece = cache(self._decode_one)
        self.opening = lru_cache(1)(self._opening)  # a group's trajectories come one after another

    def _opening(self, prompt_ids: tuple[int, ...]) -> str:
        """Return the prompt from its open tag on, if its final turn leaves a span open."""
        text = self._decode(without_pictures(prompt_ids))
        turn = text[max((x.end() for x in self._turn.finditer(text) if not x["tag"]), default=0) :]
        last = [span for span in find_spans(turn, self.tags) if not span.closed]
        if not last:
            return ""
        for tag in self._opener.finditer(turn, last[0].outer_start):
            # Within a line, and followed by a space or punctuation, the tag is only mentioned.
            line = turn[: tag.start()].rpartition("\n")[2]
            if not (line.strip() and re.match(r"[ \t]+\S|[.,;:)'\"`]", turn[tag.end() :])):
                return turn[tag.start() :]
        return ""

    def answer(self, text: str, cut_off: bool) -> str:
        """Return the text without its thinking spans and their tags."""
        kept, position = [], 0
        for span in find_spans(text, self.tags):
            if self._counts(span, cut_off):
                kept.append(text[position : span.outer_start])
                position = span.outer_end
        rest = _ANSWER_HEADER.sub("", "".join(kept) + text[position:])
        return text if rest == text else rest.strip()

    def marks(self, opening: str, ids: Sequence[int], cut_off: bool) -> Marks:
        """Mark the tokens whose text overlaps the body of a thinking span."""
        text, starts, ends = self._layout(opening, ids)
        inside, spans = [False] * len(ids), list(find_spans(text, self.tags))
        for span in spans:
            if span.start < span.end and self._counts(span, cut_off):
                for token in range(bisect_right(ends, span.start), bisect_left(starts, span.end)):
                    inside[token] = True
        return Marks(inside, len(spans), sum(not span.closed for span in spans))

    def episode_marks(self, trajectory: Trajectory) -> Marks:
        """Mark a trajectory's action tokens.

        Each turn is read alone, so an observation's tags open nothing.
        """
        turns = []
        for row in trajectory.rows:
            start, flags = 0, row.is_action or (True,) * len(row.response_ids)
            for is_action, run in groupby(flags):
                end = start + len(list(run))
                if is_action:
                    opening = self.opening(row.prompt_ids + row.response_ids[:start])
                    turns.append((opening, row.response_ids[start:end]))
                start = end
        cut_off = trajectory.finish == "length"
        marks = [self.marks(*turn, cut_off and n == len(turns)) for n, turn in enumerate(turns, 1)]
        inside = [flag for turn in marks for flag in turn.inside]
        return Marks(inside, sum(x.spans for x in marks), sum(x.left_open for x in marks))

    def _counts(self, span: Span, cut_off: bool) -> bool:
        # Otherwise a model could free its answer too, by ending without the closing tag.
        return span.closed or self.unclosed == "inside" or (self.unclosed == "auto" and cut_off)

    def _layout(self, text: str, ids: Sequence[int]) -> tuple[str, list[int], list[int]]:
        """Append the tokens' text to `text`; return it with each token's start and end offset."""
        parts, offset, starts, ends = [text], len(text), [], []
        for prefixes in self._units(ids):
            whole, complete = prefixes[-1], 0
            for prefix in prefixes:
                starts.append(offset + complete)
                complete = min(len(prefix.rstrip(_PARTIAL)), len(whole))
                ends.append(offset + min(complete + prefix.endswith(_PARTIAL), len(whole)))
            parts.append(whole)
            offset += len(whole)
        return "".join(parts), starts, ends

    def _units(self, ids: Sequence[int]) -> Iterator[list[str]]:
        """Yield each run of tokens that makes whole characters, as its text after each token."""
        prefixes: list[str] = []
        for index, token in enumerate(ids):
            piece = self._piece(token)
            if prefixes and (_PARTIAL not in piece or len(prefixes) == _LONGEST_UNIT):
                yield prefixes
                prefixes = []
            unit = ids[index - len(prefixes) : index + 1]
            prefixes.append(self._decode(unit) if prefixes else piece)
            if not prefixes[-1].endswith(_PARTIAL):
                yield prefixes
                prefixes = []
        if prefixes:
            yield prefixes

    def _decode_one(self, token: int) -> str:
        text = self._decode([token])
        name = self.tokenizer.convert_ids_to_tokens(token) or ""
        # SentencePiece drops the first token's leading space, so look at it in second place.
        return self._decode([token, token])[len(text) :] if name.startswith("▁") else text

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )


def thinking_weights(
    completion_ids: Tensor,
    completion_mask: Tensor,
    tokenizer: Any,
    inner_weight: float,
    *,
    prompt_ids: Sequence[Sequence[int]] | None = None,
    tags: Tags = THINK_TAGS,
    unclosed: Unclosed = "auto",
) -> Tensor:
    """Weight each completion token by whether it is inside a thinking span.

    Returns float32 [B, T]: `inner_weight` inside the spans; 1 elsewhere and in padding.

    A span that is never closed runs to the end if the row was cut off, and marks nothing if the
    row ends with the tokenizer's EOS; `unclosed` forces one rule. With `prompt_ids`, a span that
    the prompt's final turn opens goes on into the completion.
    """
    if not 0 <= inner_weight < math.inf:
        raise UsageError(f"inner_weight must be finite and not negative; found {inner_weight}.")
    if completion_ids.ndim != 2 or completion_mask.shape != completion_ids.shape:
        raise UsageError(
            "completion_ids and completion_mask must both be [B, T]; found "
            f"{list(completion_ids.shape)} and {list(completion_mask.shape)}."
        )
    if prompt_ids is not None and len(prompt_ids) != len(completion_ids):
        raise UsageError(f"prompt_ids has {len(prompt_ids)} rows; expected {len(completion_ids)}.")
    weights = torch.ones(completion_ids.shape, dtype=torch.float32)
    if inner_weight != 1:
        thinking = Thinking(tokenizer, tags, unclosed)
        for row, mask in enumerate(completion_mask.bool().cpu()):
            ids = completion_ids[row].cpu()[mask].tolist()
            opening = (
                "" if prompt_ids is None else thinking.opening(tuple(map(int, prompt_ids[row])))
            )
            marks = thinking.marks(opening, ids, cut_off=ids[-1:] != [tokenizer.eos_token_id])
            weights[row, mask.nonzero()[:, 0][marks.inside]] = inner_weight
    return weights.to(completion_ids.device)
