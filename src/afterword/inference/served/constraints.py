"""Mask a served reply's logits, so that its text fits a grammar. llguidance finds the masks."""

from functools import cached_property

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor

from afterword.chat.codec import Codec
from afterword.chat.grammar import Grammar
from afterword.errors import UsageError

_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def barred(self, drawn: list[int]) -> Tensor:
        """Take in the latest token, and mark those that cannot follow it.

        If llguidance meets one of its limits, only an EOS can, and `check` then raises.
        """
        if drawn:
            self._matcher.consume_token(drawn[-1])
        allowed = bytearray(self._matcher.compute_logit_bias())
        return torch.frombuffer(allowed, dtype=torch.uint8) == 0

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0].rstrip(".")
            raise UsageError(f"A schema cannot be enforced: {cause:.300}. Simplify it.")


class Vocabulary:
    """The bytes of a model's tokens. Its tables are made at their first use."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._contents: dict[int, bytes] = {}

    def constraint(self, grammar: Grammar) -> Constraint:
        """Compile a grammar, or refuse it."""
        matcher = LLMatcher(self._as_text, grammar.lark, log_level=0, limits=_LIMITS)
        matcher.consume_tokens(self._own.tokenize_str(grammar.begun))
        matcher.compute_bitmask()  # the first is the slowest, and shows a grammar that has no start
        constraint = Constraint(matcher)
        constraint.check()
        return constraint

    def content(self, token: int) -> bytes:
        if token not in self._contents:
            # After another token, since some tokenizers drop a first one's space.
            alone = self._codec.decode([token])
            text = self._codec.completion((token,), (token,)) or alone
            is_whole = "\N{REPLACEMENT CHARACTER}" not in alone
            self._contents[token] = text.encode() if is_whole else self._own.decode_bytes([token])
        return self._contents[token]

    @cached_property
    def _own(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._codec.tokenizer, eos_token=min(self._codec.eos_ids))
        except ValueError as error:
            raise UsageError(
                f"llguidance cannot read this model's tokenizer ({error}), so no schema or "
                "tool_choice can be enforced."
            ) from None

    @cached_property
    def _as_text(self) -> LLTokenizer:
        """The same tokens, of which a tag is the text that it stands for, as it is in a reply."""
        tokens = _Tokens(self._own, self._codec)
        return LLTokenizer(TokenizerWrapper(tokens), eos_token=sorted(self._codec.eos_ids))


class _Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, own: LLTokenizer, codec: Codec) -> None:
        self._own = own
        self.eos_token_id = min(codec.eos_ids)
        self.tokens = [own.decode_bytes([token]) for token in range(codec.vocabulary)]
        silent = {*codec.eos_ids, codec.tokenizer.pad_token_id} - {None}
        self.special_token_ids = [token for token in silent if token < codec.vocabulary]

    def __call__(self, text: bytes) -> list[int]:
        return self._own.tokenize_bytes(text)
