"""Convert between text and ids. A prompt is encoded once; a completion is only ever decoded."""

import copy
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from afterword._support.spans import any_of
from afterword.chat.messages import Json, Message
from afterword.chat.pictures.parts import is_marked
from afterword.chat.pictures.picture import FIRST_TOKEN, without_pictures
from afterword.chat.pictures.processor import PictureProcessor
from afterword.errors import UsageError

Text = str | list[Message]
Ids = tuple[int, ...]


class Codec:
    """A tokenizer, with what the model adds to it: its EOS ids, vocabulary and context."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.tokenizer = tokenizer
        self._generation = getattr(model, "generation_config", None)
        configs = [tokenizer, self._generation, _text_config(model)]
        endings = [getattr(config, "eos_token_id", None) for config in configs]
        self.eos_ids = frozenset(
            token
            for ids in endings
            if ids is not None
            for token in ([ids] if isinstance(ids, int) else ids)
        )
        self._saves_stops = False
        self.pictures: PictureProcessor | None = None  # once a policy allows them
        self.why_no_pictures = "this method reads only text. Remove the picture"
        # A padded head has rows that no token stands for. They are never sampled or scored.
        known = max(tokenizer.get_vocab().values()) + 1
        self.vocabulary = min(known, getattr(_text_config(model), "vocab_size", known))
        self._has_spares = self.vocabulary < known
        self._check_embedded([tokenizer.eos_token_id or 0])
        self.context_length: int | None = getattr(
            _text_config(model), "max_position_embeddings", None
        )

    def identity(self) -> Json:
        """Describe what must be the same for stored ids to mean the same."""
        tokens = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        digest = hashlib.sha256(tokens.encode()).hexdigest()[:16]
        return {"vocabulary": self.vocabulary, "tokenizer": digest}

    def context_limit(self, most: int | None = None) -> int:
        """Return the most tokens that one context may hold, by the model and by `most`."""
        return min(most or sys.maxsize, self.context_length or sys.maxsize)

    def encode(self, texts: Sequence[str]) -> Iterator[Ids]:
        """Encode each text, adding no special token."""
        for start in range(0, len(texts), 1024):
            batch = list(texts[start : start + 1024])
            slots: dict[int, list[int]] = {}
            for place, text in enumerate(batch):
                if self.pictures and is_marked(text):
                    batch[place], slots[place] = self.pictures.expanded(text)
            encoded = self.tokenizer(batch, add_special_tokens=False, verbose=False)
            for place, ids in enumerate(encoded["input_ids"]):
                if self.pictures and place in slots:
                    ids = self.pictures.filled(ids, slots[place])
                self._check_embedded(without_pictures(ids) if place in slots else ids)
                yield tuple(ids)

    def encode_after(self, pairs: Sequence[tuple[str, str]]) -> Iterator[Ids]:
        """Encode each second text as it follows the first. No token spans the two."""
        alone = self.encode([text for _, text in pairs])
        if not self._marks_starts:
            yield from alone
            return
        tails = [(before[-64:], text) for before, text in pairs]
        texts = [x for tail, text in tails for x in (tail, tail + text, "\n", "\n" + text)]
        encoded = self.encode(texts)
        for own in alone:
            # Where a token would span the two, a line break stands for the first text.
            tries = [(next(encoded), next(encoded)) for _ in range(2)]
            yield next((x[len(lead) :] for lead, x in tries if x[: len(lead)] == lead), own)

    def opened(self, ids: Ids) -> Ids:
        """Put one BOS before a prompt's ids, if the tokenizer uses one or there is no text."""
        bos = self.tokenizer.bos_token_id
        if bos is None and not ids:
            return (self.tokenizer.eos_token_id,)
        return (bos, *ids) if not ids or (self._adds_bos and ids[0] != bos) else ids

    def always_open_with_bos(self) -> None:
        """Make the tokenizer add a BOS, since text trained behind one needs it later too."""
        if not self._adds_bos:
            self.tokenizer = copy.deepcopy(self.tokenizer)
            self.tokenizer.bos_token = self.tokenizer.bos_token or self.tokenizer.eos_token
            self.tokenizer.add_bos_token = self._adds_bos = True

    def stop_at(self, token: str) -> None:
        """End completions at this added token too."""
        if token:
            self.eos_ids |= {self.tokenizer.convert_tokens_to_ids(token)}
            if self._saves_stops:
                self.save_stops()

    def save_stops(self) -> None:
        """Keep every token that ends a completion in the generation config, from here on.

        The trained model ends with any of them, and transformers stops only at those it lists.
        """
        self._saves_stops = True
        if self._generation is not None and self.eos_ids:
            listed = self._generation.eos_token_id
            if self.eos_ids != set(listed if isinstance(listed, list) else [listed]):
                self._generation.eos_token_id = sorted(self.eos_ids)

    @property
    def eos_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.decode([token]) for token in self.eos_ids)))

    def ending(self, ids: Ids) -> str:
        """Return the text of the EOS with which sampled ids end; "" if they were cut short."""
        return self.decode([token for token in ids[-1:] if token in self.eos_ids])

    def find_eos(self, text: str) -> re.Match[str] | None:
        return re.search(any_of(self.eos_texts), text) if self.eos_texts else None

    def leading_token(self, text: str) -> str:
        """Return the added token with which `text` starts, if any."""
        return max(filter(text.startswith, self._added), key=len, default="")

    def last_token(self, text: str) -> str:
        """Return the added token with which `text` ends, if any."""
        return max(filter(text.endswith, self._added), key=len, default="")

    def processor_for(self, where: str) -> PictureProcessor:
        """Return the processor for a picture in `where`, or say why there can be none."""
        if self.pictures is None:
            raise UsageError(f"{where} has a picture, and {self.why_no_pictures}.")
        return self.pictures

    def decode(self, ids: Sequence[int]) -> str:
        if self.pictures:
            ids = [token if token < FIRST_TOKEN else self.pictures.slot_id for token in ids]
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def completion(self, prompt_ids: Ids, ids: Ids, stop: Sequence[str] = ()) -> str:
        """Decode without EOS and padding, through the first stop string. Other tags stay."""
        silent = self.eos_ids | {self.tokenizer.pad_token_id}
        ids = tuple(token for token in ids if token not in silent)
        text = self._continuation(prompt_ids[-1:], ids)
        return text[: min((text.find(s) + len(s) for s in stop if s in text), default=None)]

    def has_ended(self, ids: Sequence[int], stop: Sequence[str]) -> bool:
        if ids[-1] in self.eos_ids:
            return True
        # A token holds at least one byte, so this tail holds any stop string that just ended.
        return any(s in self.decode(ids[-len(s.encode()) - 1 :]) for s in stop)

    def _check_embedded(self, ids: Sequence[int]) -> None:
        """Refuse a token that the model lacks, but only once used: some tokenizers have spares."""
        if self._has_spares and max(ids, default=0) >= self.vocabulary:
            raise UsageError(
                f"The tokenizer has the token {self.decode([max(ids)])!r}, and the model has no "
                "embedding for it. Call model.resize_token_embeddings(len(tokenizer)) and save "
                "it, or use its own tokenizer."
            )

    def _continuation(self, before: Ids, ids: Ids) -> str:
        """Decode `ids` after `before`, since some tokenizers drop a first token's space."""
        lead, whole = self.decode(before), self.decode(before + ids)
        return whole[len(lead) :] if whole.startswith(lead) else self.decode(ids)

    @cached_property
    def _added(self) -> list[str]:
        return [token for token in self.tokenizer.get_added_vocab() if token.strip()]

    @cached_property
    def _marks_starts(self) -> bool:
        """Whether a text's first token gains a space, as in Llama 2."""
        try:
            alone, later = self.encode(["a", "\na"])
        except Exception:  # all that `tokenizers` raises where a small vocabulary has no <unk>
            return False
        return later[-len(alone) :] != alone

    @cached_property
    def _adds_bos(self) -> bool:
        return self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config
