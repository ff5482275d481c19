"""Read rows for offline training: a sample, and its score."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from afterword._support.json_types import JsonObject, JsonValue
from afterword.data.kinds import (
    CHOSEN_COLUMNS,
    REJECTED_COLUMNS,
    REWARD_COLUMNS,
    TEXT_COLUMNS,
    advice,
    has_pairs,
    required,
)
from afterword.data.logs import has_no_reply, unlogged_replies
from afterword.data.samples import WHOLE_COLUMNS, Sample, SampleReader
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.data import DataSettings, ScoredColumns

log = logging.getLogger(__name__)

_OUTPUT_COLUMNS = ("completion", "chosen", "output", "response")
_ANSWER_COLUMNS = ("preferred_output", "answer", "solution", "target", "reply")  # outputs too
_TRUTH = {"true": 1.0, "false": 0.0}


def is_scored(table: Table, settings: DataSettings, named: ScoredColumns) -> bool:
    """Check whether the rows are written samples, as opposed to prompts with other columns."""
    if named.text_column is not None or named.reward_column is not None:
        return True
    has_prompt = settings.prompt_column is not None or table.find("prompt")
    others = _OUTPUT_COLUMNS[:2] if has_prompt else (*_OUTPUT_COLUMNS, *WHOLE_COLUMNS)
    return any(map(table.find, others))


def scored_samples(
    table: Table, settings: DataSettings, named: ScoredColumns, needs_reward: bool
) -> Iterator[Sample]:
    """Yield each row's sample. A pair gives two if scores are needed, and else its chosen side."""
    outputs = _outputs(table, named, needs_reward)
    are_outputs = next(iter(outputs)).lower() in (*_OUTPUT_COLUMNS, *_ANSWER_COLUMNS)
    reader = SampleReader(table, settings, list(outputs), are_outputs)
    rows = table.rows if reader.finish else []
    failed = {index for index, row in enumerate(rows) if has_no_reply(row)}
    if len(failed) == len(table.rows):
        raise UsageError(f"{table.name} has no reply to train on: every episode in it failed.")
    if failed:
        log.warning("%s: left out %d episodes that failed with no reply.", table.name, len(failed))
    if lost := sum(map(unlogged_replies, rows)):
        log.warning("%s lacks %d replies that agents dropped from their chats.", table.name, lost)
    for index, row in enumerate(table.rows):
        if index not in failed:
            samples = reader.samples(index)[: None if needs_reward else 1]
            for sample, reward_of in zip(samples, outputs.values(), strict=False):
                yield replace(sample, reward=reward_of(row, table.where(index)))


def _outputs(
    table: Table, named: ScoredColumns, needs_reward: bool
) -> dict[str, Callable[[JsonObject, str], float | None]]:
    """Map each column that holds samples to a function that reads their score."""
    if has_pairs(table) and named.text_column is None and named.reward_column is None:
        chosen = required(table, None, "text_column", CHOSEN_COLUMNS)
        rejected = required(table, None, "text_column", REJECTED_COLUMNS)
        if not needs_reward:
            log.warning("%s Here only the chosen sides are trained on.", advice(table))
            return dict.fromkeys([chosen, rejected], lambda *_: None)
        log.warning("%s Here each side is a sample of its own, scored +1 or -1.", advice(table))
        return {chosen: lambda *_: 1.0, rejected: lambda *_: -1.0}
    text = required(table, named.text_column, "text_column", TEXT_COLUMNS)
    if not needs_reward:
        return {text: lambda *_: None}
    reward = required(table, named.reward_column, "reward_column", REWARD_COLUMNS)
    # In a run's own log, null means that the reward abstained; elsewhere it is a gap in the data.
    may_abstain = bool(table.find("finish"))

    def score(row: JsonObject, where: str) -> float | None:
        value = row.get(reward)
        return None if value is None and may_abstain else number(value, f"{where}: {reward!r}")

    return {text: score}


def has_rewards(table: Table, named: ScoredColumns) -> bool:
    return named.reward_column is not None or any(map(table.find, REWARD_COLUMNS))


def number(value: JsonValue, where: str) -> float:
    """Read a cell that must hold a finite number."""
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        result = float(_TRUTH.get(text, text) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise UsageError(f"{where} is {value!r:.40}. It must be a number like -1.5, true or false.")
    return result
