"""Encode every row's prompt, and check its length, before anything is sampled."""

import logging
from dataclasses import dataclass

from afterword.chat.codec import Codec, Ids
from afterword.chat.renderer import Renderer
from afterword.data.prompts import PromptTable
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rollouts.episodes.tools import template_arguments
from afterword.settings.sampling import SamplingSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    """A row's prompt as token ids."""

    index: int  # in its table
    ids: Ids


def encode_prompts(table: PromptTable, codec: Codec, settings: SamplingSettings) -> list[Prompt]:
    """Render and encode a table's prompts; refuse, cut or drop those that are too long."""
    if getattr(settings, "has_agent", False):  # which writes its own
        return [Prompt(index, ()) for index in range(len(table.rows))]
    has_chat = not all(isinstance(content, str) for content in table.contents)
    if not has_chat and getattr(settings, "env", None) is None:  # whose reset may begin a chat
        settings.refuse_if_set("chat_template_kwargs", "chat prompts or --chat")
        for index in () if settings.is_resumed else range(len(table.rows)):
            table.reader.check_plain(index)
    renderer = Renderer(codec, template_arguments(settings))
    encoded = renderer.encode([renderer.prompt(content) for content in table.contents])
    return _within_limit([Prompt(*pair) for pair in enumerate(encoded)], table, codec, settings)


def _within_limit(
    prompts: list[Prompt], table: Table, codec: Codec, settings: SamplingSettings
) -> list[Prompt]:
    room = codec.context_limit() - settings.max_new_tokens
    if room < 1:
        raise UsageError(
            f"max_new_tokens is {settings.max_new_tokens}, and the model's whole context is "
            f"{codec.context_length} tokens. Lower max_new_tokens."
        )
    limit = min(room, settings.max_prompt_tokens or room)
    long = [prompt for prompt in prompts if len(prompt.ids) > limit]
    if not long:
        return prompts
    if settings.long_prompts == "cut":
        log.warning("Cut %d of %d prompts to their last %d tokens.", len(long), len(prompts), limit)
        return [Prompt(prompt.index, _cut(prompt.ids, limit, codec)) for prompt in prompts]
    if settings.long_prompts == "drop" and len(long) < len(prompts):
        log.warning("Dropped %d of %d prompts, as over %d tokens.", len(long), len(prompts), limit)
        return [prompt for prompt in prompts if len(prompt.ids) <= limit]
    cure = "Lower max_new_tokens" if limit == room else "Raise max_prompt_tokens"
    raise UsageError(
        f"{table.where(long[0].index)} has a prompt of {len(long[0].ids)} tokens, and the limit "
        f"is {limit} ({len(long)} of {len(prompts)} rows are over it). {cure}, or give "
        "--long-prompts drop or cut."
    )


def _cut(ids: Ids, limit: int, codec: Codec) -> Ids:
    if len(ids) <= limit:
        return ids
    bos = ids[:1] if ids[0] == codec.tokenizer.bos_token_id and limit > 1 else ()
    return bos + ids[len(bos) - limit :]
