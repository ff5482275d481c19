"""Find how much of a reply that is still being sampled is settled, whatever tokens follow."""

import re
from collections.abc import Iterable, Sequence

import regex

from afterword.chat.codec import Codec, Ids
from afterword.chat.context import TurnContext
from afterword.chat.replies import split_reasoning
from afterword.settings.sampling import THINK_TAGS

_TAGS = [tag for pair in THINK_TAGS for tag in pair]
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class GrowingText:
    """The text of a completion's tokens so far, in whole characters. Each token is decoded once."""

    def __init__(self, codec: Codec, prompt_ids: Ids) -> None:
        self.text = ""
        self._codec = codec
        self._before = prompt_ids[-1:]
        self._waiting: list[int] = []

    def add(self, token: int) -> None:
        codec = self._codec
        if token in codec.eos_ids or token == codec.tokenizer.pad_token_id:
            return
        self._waiting.append(token)
        # SentencePiece decodes a run of bytes as one, and loses it all if its end is broken.
        if _BYTE_TOKEN.fullmatch(codec.tokenizer.convert_ids_to_tokens(token) or ""):
            return
        text = codec.completion(self._before, tuple(self._waiting))
        if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            self.text += text
            self._before = (token,)
            self._waiting.clear()


def settled_reply(context: TurnContext, completion: str, stop: Sequence[str]) -> tuple[str, str]:
    """Return the starts of the reasoning and the content that the finished reply will have.

    The content stops where a tool call may begin, since only the reply's end shows if it is one.
    """
    found = context.find_stop(completion, stop)
    completion = without_start_of(stop, completion[: found[0]] if found else completion)
    text = without_start_of(_TAGS, context.opener + completion)
    reasoning, answer = split_reasoning(text, context.text)
    replies = context.renderer.replies
    if context.tools:
        opening = regex.search(context.renderer.parser.form.opening, answer, partial=True)
        answer = answer[: opening.start()] if opening else answer
    if replies.layout.lead.strip() not in answer:  # what comes before the lead is dropped
        return reasoning, ""
    answer = without_start_of([replies.layout.ending], answer.rstrip())
    return reasoning, replies.bare(answer).strip()


def without_start_of(marks: Iterable[str], text: str) -> str:
    """Remove the longest end of a text that more text could make one of these marks."""
    lengths = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
    return text[: len(text) - max(lengths, default=0)]
