"""`afterword data`: show a file's rows as training will read them."""

import logging
from typing import Any

from afterword.data.chats import Chat
from afterword.data.prompts import prompt_column, with_prompts
from afterword.data.scored import Sample, has_rewards, is_scored, scored_samples
from afterword.data.table import read_table
from afterword.methods.memory.dialogues import Dialogue, has_dialogues, read_dialogues
from afterword.settings.data import ScoredDataSettings

log = logging.getLogger(__name__)


def preview(settings: ScoredDataSettings) -> list[dict[str, Any]]:
    """Read the data as dialogues, scored samples or prompts, whichever it holds."""
    table = read_table(settings.data, settings.header)
    if has_dialogues(table):
        return list(map(_shown_dialogue, read_dialogues(table)[0]))
    if is_scored(table, settings):
        return list(map(_shown, scored_samples(table, settings, has_rewards(table, settings))))
    if settings.chat or prompt_column(table, settings):
        return with_prompts(table, settings).rows
    log.warning("Training will need --prompt-column or --text-column for %s.", table.name)
    return table.rows


def _shown(sample: Sample) -> dict[str, Any]:
    match sample.content:
        case [str(prompt), str(completion)]:
            content: dict[str, Any] = {"prompt": prompt, "completion": completion}
        case Chat(messages, arguments) if sample.completion is not None:
            content = {"prompt": messages, "completion": sample.completion, **arguments}
        case Chat(messages, arguments):
            content = {"messages": messages, **arguments}
        case [int(), *_]:
            content = {"input_ids": sample.content}
        case _:
            content = {"text": sample.content}
    return content if sample.reward is None else content | {"reward": sample.reward}


def _shown_dialogue(dialogue: Dialogue) -> dict[str, Any]:
    first, *rest = dialogue.turns
    turns = [{"query": x.query, "answer": x.answer, "scored": x.is_scored} for x in rest]
    return {"query": first.query, "answer": first.answer, "interactions": turns}
