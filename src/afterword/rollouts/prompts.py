"""Encode every row's prompt, and check its length, before anything is sampled."""

import logging
from dataclasses import dataclass

from afterword.chat.codec import Codec, Ids
from afterword.chat.pictures.ids import check_cut
from afterword.chat.renderer import Renderer
from afterword.data.prompts import PromptTable
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.rollouts.episodes.tools import template_arguments
from afterword.settings.data import DataSettings
from afterword.settings.online import TaskSettings
from afterword.settings.sampling import SamplingSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncodedPrompt:
    """A row's prompt as token ids."""

    index: int  # in its table
    ids: Ids


def encode_task(table: PromptTable, codec: Codec, settings: TaskSettings) -> list[EncodedPrompt]:
    """Encode a table's prompts for the way that they are played."""
    if settings.episodes.writes_prompts:
        return [EncodedPrompt(index, ()) for index in range(len(table.rows))]
    if settings.episodes.env is None:  # whose reset may begin a chat
        check_plain_prompts(table, settings.inputs)
    return encode_prompts(table, Renderer(codec, template_arguments(settings)), settings.sampling)


def check_plain_prompts(table: PromptTable, settings: DataSettings) -> None:
    """Refuse what only a chat template could use, if no prompt is a chat."""
    if all(isinstance(content, str) for content in table.contents):
        settings.refuse_if_set("chat_template_kwargs", "chat prompts or --chat")
        for index in () if settings.is_resumed else range(len(table.rows)):
            table.reader.check_plain(index)


def encode_prompts(
    table: PromptTable, renderer: Renderer, settings: SamplingSettings
) -> list[EncodedPrompt]:
    """Render and encode a table's prompts; refuse, cut or drop those that are too long."""
    encoded = renderer.encode([renderer.prompt(content) for content in table.contents])
    prompts = [EncodedPrompt(*pair) for pair in enumerate(encoded)]
    return _within_limit(prompts, table, renderer.codec, settings)


def _within_limit(
    prompts: list[EncodedPrompt], table: Table, codec: Codec, settings: SamplingSettings
) -> list[EncodedPrompt]:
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
        return [_cut(prompt, limit, codec, table) for prompt in prompts]
    if settings.long_prompts == "drop" and len(long) < len(prompts):
        log.warning("Dropped %d of %d prompts, as over %d tokens.", len(long), len(prompts), limit)
        return [prompt for prompt in prompts if len(prompt.ids) <= limit]
    cure = "Lower max_new_tokens" if limit == room else "Raise max_prompt_tokens"
    raise UsageError(
        f"{table.where(long[0].index)} has a prompt of {len(long[0].ids)} tokens, and the limit "
        f"is {limit} ({len(long)} of {len(prompts)} rows are over it). {cure}, or give "
        "--long-prompts drop or cut."
    )


def _cut(prompt: EncodedPrompt, limit: int, codec: Codec, table: Table) -> EncodedPrompt:
    ids = prompt.ids
    if len(ids) <= limit:
        return prompt
    bos = ids[:1] if ids[0] == codec.tokenizer.bos_token_id and limit > 1 else ()
    check_cut(ids[: len(bos) - limit], table.where(prompt.index), "max_prompt_tokens")
    return EncodedPrompt(prompt.index, bos + ids[len(bos) - limit :])
