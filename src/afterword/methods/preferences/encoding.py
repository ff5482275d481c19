"""From a pair's two samples to ids, cut to the length limit."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from afterword.chat.codec import Codec
from afterword.chat.messages import Chat
from afterword.chat.pictures.ids import check_cut
from afterword.chat.renderer import Renderer, Segments
from afterword.data.pairs import Pair
from afterword.data.samples import Sample
from afterword.methods.common.segments import encode_samples
from afterword.methods.preferences.settings import PairSettings
from afterword.rewards.classifier_tokens import (
    ClassifierTokens,
    form_of,
    reward_tokenizer,
    with_reply,
)
from afterword.trajectory import Row

Side = list[Row]  # several only for a chat whose template rewrites earlier turns


class Encoded(NamedTuple):
    """A pair's two sides. One with no rows has nothing left to train."""

    chosen: Side
    rejected: Side
    was_cut: bool


class ReplyEncoder:
    """DPO's encoder: the prompt as it is when sampling, and then each reply as actions."""

    def __init__(self, codec: Codec, settings: PairSettings, limit: int | None) -> None:
        self.renderer = Renderer(codec, settings.inputs.chat_template_kwargs)
        self.limit, self.truncate = limit or math.inf, settings.lengths.truncate

    def __call__(self, pairs: Sequence[Pair]) -> Iterator[Encoded]:
        samples = (side for pair in pairs for side in (pair.chosen, pair.rejected))
        sides = encode_samples(samples, self.renderer, None, str)
        for pair, chosen in zip(pairs, sides, strict=False):
            yield self._cut(chosen, next(sides), getattr(pair.chosen.content, "where", ""))

    def _cut(self, chosen: list[Segments], rejected: list[Segments], where: str) -> Encoded:
        """Cut the replies' ends. With `left`, first cut the prompt's start, alike for both."""
        rows = [*chosen, *rejected]
        excess = max(sum(map(len, row)) for row in rows) - self.limit
        dropped = 0
        if excess > 0 and self.truncate == "left":
            dropped = int(min(excess, *(len(row[0]) - 1 for row in rows)))
        first, second = (
            [self._row(row, dropped, where) for row in side] for side in (chosen, rejected)
        )
        return Encoded([x for x in first if x], [x for x in second if x], excess > 0)

    def _row(self, segments: Segments, dropped: int, where: str) -> Row | None:
        prompt, *later = segments
        kept = int(prompt[0] == self.renderer.codec.tokenizer.bos_token_id)
        check_cut(prompt[kept : kept + dropped], where, "max_length")
        prompt = prompt[:kept] + prompt[kept + dropped :]
        flags = [place % 2 == 0 for place, segment in enumerate(later) for _ in segment]
        flags = flags[: int(max(min(self.limit - len(prompt), len(flags)), 0))]
        response = tuple(token for segment in later for token in segment)
        check_cut(response[len(flags) :], where, "max_length")
        if not any(flags):
            return None
        return Row(prompt, response[: len(flags)], () if all(flags) else tuple(flags))


class ScoreEncoder:
    """A reward model's encoder: the tokens that `--reward model:RUN` will give it.

    It replaces the codec's tokenizer with the one that the reward model is saved with.
    """

    def __init__(
        self, codec: Codec, settings: PairSettings, limit: int | None, pairs: Sequence[Pair]
    ) -> None:
        forms = {form_of(pair.chosen.content) for pair in pairs}
        options = limit, settings.lengths.truncate, settings.inputs.chat_template_kwargs, forms
        codec.tokenizer = reward_tokenizer(codec.tokenizer, *options)
        self.codec, self.tokens = codec, ClassifierTokens(codec.tokenizer, codec.context_length)

    def __call__(self, pairs: Sequence[Pair]) -> Iterator[Encoded]:
        for pair in pairs:
            (chosen, cut), (rejected, also_cut) = map(self._ids, (pair.chosen, pair.rejected))
            shared = max(len(os.path.commonprefix([chosen, rejected])), 1)  # noqa: RUF071
            yield Encoded(_scored(chosen, shared), _scored(rejected, shared), cut or also_cut)

    def _ids(self, sample: Sample) -> tuple[tuple[int, ...], bool]:
        tokenizer, content = self.codec.tokenizer, sample.content
        if not isinstance(content, Chat):
            content = "".join(content).removesuffix(tokenizer.eos_token or "")
        else:
            if sample.completion is not None:
                content = with_reply(content, sample.completion)
            if tokenizer.chat_template:
                self.tokens.template.check(content, "finished")
        ids, was_cut = self.tokens.encode(content)
        while ids and ids[-1] == tokenizer.pad_token_id:  # transformers scores the token before
            ids.pop()
        return tuple(ids), was_cut


def _scored(ids: tuple[int, ...], shared: int) -> Side:
    """Make a row whose one action follows `ids`, so that their last state is what is read."""
    flags = (False,) * len(ids[shared:]) + (True,)
    return [Row(ids[:shared], (*ids[shared:], 0), flags)] if ids else []
