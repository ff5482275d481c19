"""Find text from a tool or an environment that no context could hold, without encoding it all."""

import json
import logging
from dataclasses import dataclass, field

from afterword.chat.codec import Codec
from afterword.chat.messages import Message

log = logging.getLogger(__name__)

_MOST_TOKENS = 2**20  # of one text, also where the model states no limit
_PIECE = 2**15  # characters that are encoded at once


@dataclass
class SizeLimit:
    """The limit on what one call may add to an episode."""

    codec: Codec
    max_tokens: int  # in one context
    _named: set[str] = field(default_factory=set)

    def refuses(self, source: str, content: str | list[Message]) -> bool:
        """Check whether `content` alone overfills a context. Each source is warned of once."""
        text = content if isinstance(content, str) else _text_of(content)
        limit = min(self.max_tokens, _MOST_TOKENS)
        if not exceeds(self.codec, text, limit):
            return False
        if source not in self._named:
            self._named.add(source)
            log.warning(
                "%s returned %s characters, and a whole episode holds only %s tokens. An episode "
                "ends at such a result. Return less, such as the first page.",
                source,
                f"{len(text):,}",
                f"{limit:,}",
            )
        return True


def exceeds(codec: Codec, text: str, limit: int) -> bool:
    """Check whether a text has more than `limit` tokens, at a cost that the limit bounds."""
    if len(text) <= limit:  # it is cheap to encode whole, and the caller then has the exact count
        return False
    tokens = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        tokens += len(codec.tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"])
        if tokens > limit:
            return True
    return False


def _text_of(messages: list[Message]) -> str:
    """Join the messages' text. Each message takes at least a token, as its line's end does."""
    contents = (message.get("content", "") for message in messages)
    return "\n".join(x if isinstance(x, str) else json.dumps(x, default=str) for x in contents)
