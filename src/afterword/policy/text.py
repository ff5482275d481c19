"""Between text and ids. A prompt is encoded once; a completion is only ever decoded."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from afterword.policy.stream import Ids

Text = str | list[dict[str, Any]]


class Codec:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.tokenizer = tokenizer
        configs = [tokenizer, getattr(model, "generation_config", None), _text_config(model)]
        endings = [getattr(config, "eos_token_id", None) for config in configs]
        self.eos_ids = frozenset(
            token
            for ids in endings
            if ids is not None
            for token in ([ids] if isinstance(ids, int) else ids)
        )
        # A padded head has rows that no token stands for. They are never sampled or scored.
        known = max(tokenizer.get_vocab().values()) + 1
        self.vocabulary = min(known, getattr(_text_config(model), "vocab_size", known))
        self.context_length: int | None = getattr(
            _text_config(model), "max_position_embeddings", None
        )

    def identity(self) -> dict[str, Any]:
        """What must be the same for stored ids to mean the same."""
        tokens = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        digest = hashlib.sha256(tokens.encode()).hexdigest()[:16]
        return {"vocabulary": self.vocabulary, "tokenizer": digest}

    def render(self, prompt: Text, template_arguments: Mapping[str, Any]) -> str:
        if isinstance(prompt, str):
            return prompt
        prefilled = prompt[-1]["role"] == "assistant"
        return self.tokenizer.apply_chat_template(
            prompt,
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            **template_arguments,
        )

    def encode(self, texts: Sequence[str]) -> Iterator[Ids]:
        """Just the text's own tokens."""
        for start in range(0, len(texts), 1024):
            batch = list(texts[start : start + 1024])
            encoded = self.tokenizer(batch, add_special_tokens=False, verbose=False)
            yield from map(tuple, encoded["input_ids"])

    def opened(self, ids: Ids) -> Ids:
        """A prompt's ids, behind one BOS if the tokenizer uses one or there is no text."""
        bos = self.tokenizer.bos_token_id
        if bos is None and not ids:
            return (self.tokenizer.eos_token_id,)
        return (bos, *ids) if not ids or (self._adds_bos and ids[0] != bos) else ids

    def always_open_with_bos(self) -> None:
        """Text trained behind a BOS needs one later too, so the saved tokenizer adds it."""
        if not self._adds_bos:
            self.tokenizer = copy.deepcopy(self.tokenizer)
            self.tokenizer.bos_token = self.tokenizer.bos_token or self.tokenizer.eos_token
            self.tokenizer.add_bos_token = self._adds_bos = True

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def completion(self, prompt_ids: Ids, ids: Ids, stop: Sequence[str] = ()) -> str:
        """The text without EOS and padding, through the first stop string. Other tags stay."""
        silent = self.eos_ids | {self.tokenizer.pad_token_id}
        ids = tuple(token for token in ids if token not in silent)
        text = self._continuation(prompt_ids[-1:], ids)
        return text[: min((text.find(s) + len(s) for s in stop if s in text), default=None)]

    def has_ended(self, ids: Sequence[int], stop: Sequence[str]) -> bool:
        if ids[-1] in self.eos_ids:
            return True
        # A token holds at least one byte, so this tail holds any stop string that just ended.
        return any(s in self.decode(ids[-len(s.encode()) - 1 :]) for s in stop)

    def _continuation(self, before: Ids, ids: Ids) -> str:
        """Some tokenizers drop a leading space unless a token comes before it."""
        lead, whole = self.decode(before), self.decode(before + ids)
        return whole[len(lead) :] if whole.startswith(lead) else self.decode(ids)

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config
