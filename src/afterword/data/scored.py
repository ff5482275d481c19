"""Read rows for offline training: a sample, and its score."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from afterword.data.cells import checked_text, plain, without_nulls
from afterword.data.chats import Chat, ChatReader
from afterword.data.kinds import CHAT_COLUMNS, REWARD_COLUMNS, TEXT_COLUMNS, advice, required
from afterword.data.messages import Message, checked_messages, unpacked
from afterword.data.prompts import prompt_column, read_prompt, with_own_system, with_system
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.data import DataSettings, ScoredDataSettings

log = logging.getLogger(__name__)

_WHOLE_COLUMNS = ("text", *CHAT_COLUMNS, "input_ids")  # each holds a sample with its prompt
_OUTPUT_COLUMNS = ("completion", "chosen", "output", "response")
_TRUTH = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True, slots=True)
class Sample:
    """One stored sample to train on, with its reward.

    `content` is text, alternating prompts and outputs, a chat or token ids.
    """

    content: str | list[Any] | Chat
    reward: float | None
    row: int
    cut_off: bool = False  # by the token limit of the run that wrote it
    completion: str | None = None  # text that goes on from a chat just as it is


def is_scored(table: Table, settings: ScoredDataSettings) -> bool:
    """Check whether the rows are written samples, as opposed to prompts with other columns."""
    if settings.text_column is not None or settings.reward_column is not None:
        return True
    has_prompt = settings.prompt_column is not None or table.find("prompt")
    others = _OUTPUT_COLUMNS[:2] if has_prompt else (*_OUTPUT_COLUMNS, *_WHOLE_COLUMNS)
    return any(map(table.find, others))


class SampleReader:
    """A reader of a row's samples, each joined to the row's prompt."""

    def __init__(self, table: Table, settings: DataSettings, are_outputs: bool) -> None:
        self.table, self.settings, self.chats = table, settings, ChatReader(table)
        self.finish = table.find("finish")
        # Another column beside Alpaca's instruction may hold the whole sample, formatted.
        has_prompt = are_outputs or settings.prompt_column is not None or table.find("prompt")
        self.prompt = prompt_column(table, settings) if has_prompt else None

    def samples(self, index: int, columns: Sequence[str]) -> list[Sample]:
        """Read one column of a row, or the two of a pair. The samples have no reward yet."""
        row, where = self.table.rows[index], self.table.where(index)
        contents = [_content(row.get(column), f"{where}: {column!r}") for column in columns]
        shared = _shared(*contents) if len(contents) == 2 else 0
        contents = [_untrained(x, shared) if _is_chat(x) else x for x in contents]
        return [self._sample(index, *cell) for cell in zip(columns, contents, strict=True)]

    def _sample(self, index: int, column: str, content: Any) -> Sample:
        table, settings, prompt = self.table, self.settings, self.prompt
        row, where, is_chat, completion = (
            table.rows[index],
            table.where(index),
            _is_chat(content),
            None,
        )
        is_whole = settings.prompt_column is None and column.lower() in _WHOLE_COLUMNS
        if prompt and prompt != column and not is_whole:
            given = settings.model_copy(update={"chat": True}) if is_chat else settings
            before = read_prompt(table, row, prompt, given, f"{where}: {prompt!r}")
            content, completion = _joined(before, content, bool(self.finish), where)
        elif is_chat:
            content = with_own_system(table, row, column, content)
            content = with_system(content, settings.system_prompt)
        elif content == "":
            raise UsageError(f"{where}: {column!r} is empty. Fill it in, or remove the row.")
        elif settings.chat and not settings.is_stored("chat") and isinstance(content, str):
            raise UsageError(f"{where} has no prompt for --chat to wrap. Give --prompt-column.")
        content = self.chats.chat(content, index) if _is_chat(content) else content
        return Sample(content, None, index, row.get(self.finish or "") == "length", completion)


def scored_samples(
    table: Table, settings: ScoredDataSettings, needs_reward: bool
) -> Iterator[Sample]:
    """Yield each row's sample, or two samples for a chosen and rejected pair."""
    outputs = _outputs(table, settings, needs_reward)
    reader = SampleReader(table, settings, next(iter(outputs)).lower() in _OUTPUT_COLUMNS)
    if reader.finish and any(_turns(row) > 1 for row in table.rows):
        log.warning("%s holds episodes, whose observations would be trained on too.", table.name)
    for index, row in enumerate(table.rows):
        samples = reader.samples(index, list(outputs))
        for sample, reward_of in zip(samples, outputs.values(), strict=True):
            yield replace(sample, reward=reward_of(row, table.where(index)))


def _outputs(
    table: Table, settings: ScoredDataSettings, needs_reward: bool
) -> dict[str, Callable[[dict[str, Any], str], float | None]]:
    """Map each column that holds samples to a function that reads their score."""
    chosen, rejected = table.find("chosen"), table.find("rejected")
    if chosen and rejected and settings.text_column is None and settings.reward_column is None:
        log.warning("%s Here each side is a sample of its own, scored +1 or -1.", advice(table))
        return {chosen: lambda *_: 1.0, rejected: lambda *_: -1.0}
    text = required(table, settings.text_column, "text_column", TEXT_COLUMNS)
    if not needs_reward:
        return {text: lambda *_: None}
    reward = required(table, settings.reward_column, "reward_column", REWARD_COLUMNS)
    # In a run's own log, null means that the reward abstained; elsewhere it is a gap in the data.
    may_abstain = bool(table.find("finish"))

    def score(row: dict[str, Any], where: str) -> float | None:
        value = row.get(reward)
        return None if value is None and may_abstain else number(value, f"{where}: {reward!r}")

    return {text: score}


def has_rewards(table: Table, settings: ScoredDataSettings) -> bool:
    return settings.reward_column is not None or any(map(table.find, REWARD_COLUMNS))


def number(value: Any, where: str) -> float:
    """Read a cell that must hold a finite number."""
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        result = float(_TRUTH.get(text, text) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise UsageError(f"{where} is {value!r:.40}. It must be a number like -1.5, true or false.")
    return result


def _turns(row: dict[str, Any]) -> int:
    """Count the turns of an episode in a run's own log."""
    return (notes.get("turns") or 1) if isinstance(notes := row.get("notes"), dict) else 1


def _content(value: Any, where: str) -> Any:
    value = unpacked("" if value is None else value, where)
    if isinstance(value, str):
        return checked_text(value, where)
    value = list(value) if isinstance(value, tuple) else value
    if isinstance(value, list) and not value:
        raise UsageError(f"{where} is empty. Fill it in, or remove the row.")
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return [checked_text(item, where) for item in value]
    return checked_messages(value, where)


def _is_chat(content: Any) -> bool:
    return isinstance(content, list) and isinstance(content[0], dict)


def _joined(
    prompt: str | list[Message], output: Any, was_sampled: bool, where: str
) -> tuple[list[Any], str | None]:
    """Join a prompt and an output; return the sample, and any text that continues it.

    Nothing in the prompt is trained.
    """
    if isinstance(prompt, str) and isinstance(output, str):
        return [prompt, output], None
    if isinstance(output, str):
        prompt = _untrained(list[Any](prompt), len(prompt))
        if was_sampled or prompt[-1]["role"] == "assistant":
            return prompt, output
        return [*prompt, {"role": "assistant", "content": output}], None
    replies, prompt = checked_messages(output, where), list[Any](prompt)
    has_own_system = prompt[0]["role"] == "system" and replies[0]["role"] != "system"
    system = [prompt.pop(0)] if has_own_system else []
    shared = _shared(prompt, replies, keep_last=False)
    opens_chat = replies[0]["role"] in ("system", "user")
    if shared or (opens_chat and all(message["role"] != "assistant" for message in prompt)):
        return [*system, *_untrained(replies, shared)], None  # it repeats the prompt
    return [*system, *_untrained(prompt, len(prompt)), *replies], None


def _shared(first: Any, second: Any, keep_last: bool = True) -> int:
    """Count the leading messages that two chats share. With `keep_last`, never all of either."""
    if not (first and _is_chat(first) and _is_chat(second)):
        return 0
    end = -1 if keep_last else None
    pairs = zip(map(_said, first[:end]), map(_said, second[:end]), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _said(message: Message) -> Any:
    return without_nulls(plain([message.get(key) for key in ("role", "content", "tool_calls")]))


def _untrained(messages: list[Message], count: int) -> list[Message]:
    """Set the weight of the replies among the first `count` messages to 0."""
    first = [x if x["role"] in ("system", "user") else x | {"weight": 0} for x in messages[:count]]
    return first + messages[count:]
