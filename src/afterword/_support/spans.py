"""Find where thinking tags open and close in a text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Tags = Sequence[tuple[str, str]]


class Span(NamedTuple):
    """A thinking span: text[start:end] is its body, and text[outer_start:outer_end] adds tags."""

    outer_start: int
    start: int
    end: int
    outer_end: int
    closed: bool


def find_spans(text: str, tags: Tags) -> Iterator[Span]:
    """Yield a text's thinking spans. They do not nest; only a tag's own partner closes it."""
    closers, position = dict(tags), 0
    opener = re.compile(any_of(closers))
    while tag := opener.search(text, position):
        closer = closers[tag.group()]
        end = text.find(closer, tag.end())
        if end < 0:
            yield Span(tag.start(), tag.end(), len(text), len(text), closed=False)
            return
        position = end + len(closer)
        yield Span(tag.start(), tag.end(), end, position, closed=True)


def any_of(texts: Iterable[str]) -> str:
    """Build a regex that matches any of the texts, the longest first."""
    return "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True))
