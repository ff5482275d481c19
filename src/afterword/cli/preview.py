"""`afterword data`: show a file's rows as training will read them."""

import logging
from itertools import takewhile
from operator import eq

from afterword._support.json_types import JsonObject
from afterword.chat.messages import Chat
from afterword.data.kinds import has_pairs
from afterword.data.pairs import LeftOut, Pair, read_pairs
from afterword.data.prompts import prompt_column, with_prompts
from afterword.data.samples import Sample
from afterword.data.scored import has_rewards, is_scored, scored_samples
from afterword.data.table import Table, read_table
from afterword.errors import UsageError
from afterword.methods.memory.dialogues import Dialogue, has_dialogues, read_dialogues
from afterword.settings.data import PreviewSettings

log = logging.getLogger(__name__)

_NOT_FOR_DIALOGUES = "prompt_column chat text_column reward_column chosen_column rejected_column"


def preview(settings: PreviewSettings) -> list[JsonObject]:
    """Read the data as dialogues, pairs, scored samples or prompts, whichever it holds."""
    inputs, named = settings.inputs, settings.scored
    table = read_table(inputs.data, inputs.header)
    if has_dialogues(table):
        for name in _NOT_FOR_DIALOGUES.split():
            settings.refuse_if_set(name, "rows other than a memory's episodes")
        return list(map(_shown_dialogue, read_dialogues(table)[0]))
    if _reads_pairs(table, settings):
        left_out = LeftOut(table)
        pairs = list(map(_shown_pair, read_pairs(table, inputs, settings.pairs, left_out, True)))
        left_out.report(most_named=None)
        return pairs
    if is_scored(table, inputs, named):
        return list(map(_shown, scored_samples(table, inputs, named, has_rewards(table, named))))
    if inputs.chat or prompt_column(table, inputs):
        return with_prompts(table, inputs).rows
    log.warning("Training will need --prompt-column or --text-column for %s.", table.name)
    return table.rows


def _shown(sample: Sample) -> JsonObject:
    match sample.content:
        case str(prompt) if sample.turns:
            content: JsonObject = {"prompt": prompt, "messages": sample.turns}
        case Chat(messages, arguments) if sample.turns:
            content = {"prompt": messages, "messages": sample.turns, **arguments}
        case [str(prompt), str(completion)]:
            content = {"prompt": prompt, "completion": completion}
        case Chat(messages, arguments) if sample.completion is not None:
            content = {"prompt": messages, "completion": sample.completion, **arguments}
        case Chat(messages, arguments):
            content = {"messages": messages, **arguments}
        case [int(), *_]:
            content = {"input_ids": sample.content}
        case _:
            content = {"text": sample.content}
    return content if sample.reward is None else content | {"reward": sample.reward}


def _reads_pairs(table: Table, settings: PreviewSettings) -> bool:
    names_sides = (
        settings.pairs.chosen_column is not None or settings.pairs.rejected_column is not None
    )
    names_samples = (
        settings.scored.text_column is not None or settings.scored.reward_column is not None
    )
    if names_sides and names_samples:
        raise UsageError("Name the columns of pairs or those of scored text, and not both.")
    return names_sides or (has_pairs(table) and not names_samples)


def _shown_pair(pair: Pair) -> JsonObject:
    """Show the prompt once, and then what each side adds to it."""
    chosen, rejected = _shown(pair.chosen), _shown(pair.rejected)
    if "messages" in chosen and "messages" in rejected:
        first, second = chosen.pop("messages"), rejected["messages"]
        shared = len(list(takewhile(bool, map(eq, first[:-1], second[:-1]))))
        sides = {"prompt": first[:shared], "chosen": first[shared:], "rejected": second[shared:]}
    else:
        sides = {"chosen": chosen.pop("completion", None), "rejected": rejected.get("completion")}
    return {"prompt": None} | sides | chosen | ({"margin": pair.margin} if pair.margin else {})


def _shown_dialogue(dialogue: Dialogue) -> JsonObject:
    first, *rest = dialogue.turns
    turns = [{"query": x.query, "answer": x.answer, "scored": x.is_scored} for x in rest]
    return {"query": first.query, "answer": first.answer, "interactions": turns}
