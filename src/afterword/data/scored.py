"""Rows as offline training reads them: a sample, and its score."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from afterword.data.prompts import as_prompt, checked_messages, checked_text, unpacked
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.offline import ScoredDataSettings

_REWARD_COLUMNS = "reward score label"
_TRUTH = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True, slots=True)
class Sample:
    """`content` is text, alternating prompts and outputs, chat messages or token ids."""

    content: str | list[Any]
    reward: float | None
    row: int
    cut_off: bool = False  # by the token limit of the run that wrote it


def is_scored(table: Table, settings: ScoredDataSettings) -> bool:
    """Whether the rows are written samples, as opposed to prompts with other columns."""
    if settings.text_column is not None or settings.reward_column is not None:
        return True
    has_prompt = settings.prompt_column is not None or table.find("prompt")
    wholes = () if has_prompt else ("text", "messages", "input_ids")
    return any(map(table.find, ("completion", "chosen", *wholes)))


def scored_samples(
    table: Table, settings: ScoredDataSettings, needs_reward: bool
) -> Iterator[Sample]:
    prompt = table.find("prompt")
    if settings.prompt_column is not None:
        prompt = table.require(settings.prompt_column, "prompt_column")
    finish = table.find("finish")
    outputs = _outputs(table, settings, needs_reward)
    for index, row in enumerate(table.rows):
        for column, reward_of in outputs.items():
            where = table.where(index)
            content = _content(row.get(column), settings, f"{where}: {column!r}")
            # A `text` or `messages` column beside a prompt is the whole sample already.
            is_whole = settings.prompt_column is None and column.lower() in (
                "text",
                "messages",
                "input_ids",
            )
            if prompt and prompt != column and not is_whole:
                content = _joined(row.get(prompt), content, settings, f"{where}: {prompt!r}")
            elif content == "":
                raise UsageError(f"{where}: {column!r} is empty. Fill it in, or remove the row.")
            elif settings.chat and isinstance(content, str):
                raise UsageError(f"{where} has no prompt for --chat to wrap. Give --prompt-column.")
            yield Sample(content, reward_of(row, where), index, row.get(finish or "") == "length")


def _outputs(
    table: Table, settings: ScoredDataSettings, needs_reward: bool
) -> dict[str, Callable[[dict[str, Any], str], float | None]]:
    """The columns that hold samples, each with how to read its score."""
    chosen, rejected = table.find("chosen"), table.find("rejected")
    if chosen and rejected and settings.text_column is None and settings.reward_column is None:
        return {chosen: lambda *_: 1.0, rejected: lambda *_: -1.0}
    text = _column(table, settings.text_column, "text_column", "text completion messages input_ids")
    if not needs_reward:
        return {text: lambda *_: None}
    reward = _column(table, settings.reward_column, "reward_column", _REWARD_COLUMNS)
    # In a run's own log, null means that the reward abstained; elsewhere it is a gap in the data.
    may_abstain = bool(table.find("finish"))
    return {text: lambda row, where: _number(row.get(reward), may_abstain, f"{where}: {reward!r}")}


def has_rewards(table: Table, settings: ScoredDataSettings) -> bool:
    return settings.reward_column is not None or any(map(table.find, _REWARD_COLUMNS.split()))


def _column(table: Table, given: int | str | None, setting: str, usual: str) -> str:
    if given is None:
        given = next(filter(table.find, usual.split()), usual.split()[0])
    return table.require(given, setting)


def _number(value: Any, may_abstain: bool, where: str) -> float | None:
    if value is None and may_abstain:
        return None
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        number = float(_TRUTH.get(text, text) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"{where} is {value!r:.40}. It must be a number like -1.5, true or false.")
    return number


def _content(value: Any, settings: ScoredDataSettings, where: str) -> str | list[Any]:
    value = unpacked("" if value is None else value)
    if isinstance(value, str):
        return checked_text(value, where)
    value = list(value) if isinstance(value, tuple) else value
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return value
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return [checked_text(item, where) for item in value]
    return as_prompt(checked_messages(value, where), settings, where)


def _joined(
    prompt: Any, output: str | list[Any], settings: ScoredDataSettings, where: str
) -> list[Any]:
    if isinstance(output, str):
        prompt = as_prompt(prompt, settings, where)
        if isinstance(prompt, str):
            return [prompt, output]
        if prompt[-1]["role"] == "assistant":  # the completion went on from a prefilled reply
            return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + output}]
        return [*prompt, {"role": "assistant", "content": output}]
    replies = checked_messages(output, where)
    if any(message["role"] == "user" for message in replies[:2]):  # it repeats the prompt
        return replies
    prompt = as_prompt(prompt, settings.model_copy(update={"chat": True}), where)
    return [*prompt, *replies]
