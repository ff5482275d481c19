"""The tokens that a classifier reads. A reward model's training and its scoring both use these."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from afterword.chat.messages import Chat
from afterword.chat.template import ChatTemplate
from afterword.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_RECORD = "afterword_reward_model"  # a key of tokenizer_config.json


class ClassifierTokens:
    """An encoder of a whole text or chat, as a classifier's tokenizer prescribes."""

    def __init__(self, tokenizer: Any, positions: int | None) -> None:
        self.tokenizer = tokenizer
        self.record = tokenizer.init_kwargs.get(_RECORD, {})  # how it was trained, if by us
        self.template = ChatTemplate(tokenizer, self.record.get("chat_template_kwargs"))
        self.limit = min(tokenizer.model_max_length, positions or 2**30)
        self.side = tokenizer.truncation_side = self.record.get("truncate", "left")

    def encode(self, content: str | Chat) -> tuple[list[int], bool]:
        """Return the ids, and whether they were cut to the limit."""
        options = {"add_special_tokens": True, "verbose": False}
        if isinstance(content, str):
            text = content
        elif self.tokenizer.chat_template:
            text, options["add_special_tokens"] = self.template.render(content, "finished"), False
        else:
            text = "\n".join(message.get("content", "") for message in content.messages)
        ids = self.tokenizer(text, **options)["input_ids"]
        if len(ids) <= self.limit:
            return ids, False
        cut = self.tokenizer(text, truncation=True, max_length=self.limit, **options)
        return cut["input_ids"], True


def usable_positions(model: "PreTrainedModel") -> int | None:
    """Return the most tokens that a classifier can read; None if its config states no limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for name, module in model.named_modules():
        padding = getattr(module, "padding_idx", None)
        if positions and name.endswith("position_embeddings") and padding is not None:
            return positions - padding - 1  # RoBERTa and its kin count from after the padding id
    return positions


def form_of(content: object) -> str:
    return "chats" if isinstance(content, Chat) else "plain text"


def with_reply(prompt: Chat, text: str) -> Chat:
    """Add text to a chat as its last reply, or as the rest of one that the prompt began."""
    messages = list(prompt.messages)
    prefill = messages.pop().get("content", "") if messages[-1]["role"] == "assistant" else ""
    return replace(prompt, messages=[*messages, {"role": "assistant", "content": prefill + text}])


def reward_tokenizer(
    tokenizer: Any,
    limit: int | None,
    truncate: str,
    chat_template_kwargs: dict[str, Any],
    forms: Iterable[str],
) -> Any:
    """Copy a language model's tokenizer for a reward model, and record how that reads its input.

    The copy ends plain text with EOS by itself, so that any program gets the trained tokens.
    """
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if tokenizer.pad_token is None:
        raise UsageError("A reward model needs a tokenizer with a padding or an EOS token.")
    eos, empty = tokenizer.eos_token_id, tokenizer("")["input_ids"]
    # A classifier skips padding, so an EOS that is also the padding would never be read.
    if eos not in (None, tokenizer.pad_token_id) and empty in ([], [tokenizer.bos_token_id]):
        tokenizer.add_bos_token, tokenizer.add_eos_token = bool(empty), True
    tokenizer.model_max_length = limit or tokenizer.model_max_length
    tokenizer.padding_side, tokenizer.truncation_side = "right", truncate
    record = {"chat_template_kwargs": chat_template_kwargs, "truncate": truncate}
    tokenizer.init_kwargs |= {"padding_side": "right", "truncation_side": truncate}
    tokenizer.init_kwargs[_RECORD] = record | {"forms": sorted(forms)}
    return tokenizer
