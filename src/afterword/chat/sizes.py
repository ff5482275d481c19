"""Find text from a tool or an environment that no context could hold, without encoding it all."""

from afterword.chat.codec import Codec

MOST_TOKENS = 2**20  # in one context, also where the model states no limit
_PIECE = 2**15  # characters that are encoded at once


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
