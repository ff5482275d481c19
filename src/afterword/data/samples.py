"""Read the samples that a row stores, each joined to its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from afterword._support.cells import checked_text, plain, without_nulls
from afterword._support.json_types import JsonValue
from afterword.chat.messages import Chat, Message, checked_messages, unpacked, unpacked_reply
from afterword.data.chats import ChatReader
from afterword.data.kinds import CHAT_COLUMNS
from afterword.data.logs import is_played, logged_turns, whole_chat
from afterword.data.prompts import prompt_column, read_prompt, with_own_system, with_system
from afterword.data.questions import question_column, with_input_unpacked
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.data import DataSettings

WHOLE_COLUMNS = ("text", *CHAT_COLUMNS, "input_ids")  # each holds a sample with its prompt


@dataclass(frozen=True, slots=True)
class Sample:
    """One stored sample to train on, with its reward.

    `content` is text, alternating prompts and outputs, a chat or token ids.
    """

    content: str | list[JsonValue] | Chat
    reward: float | None
    row: int
    cut_off: bool = False  # by the token limit of the run that wrote it
    completion: str | None = None  # text that goes on from a chat just as it is
    turns: Sequence[Message] = ()  # of an environment's episode, whose prompt is `content`

    @property
    def is_ids(self) -> bool:
        return isinstance(self.content, list) and isinstance(self.content[0], int)


class SampleReader:
    """A reader of the samples in one column, or in the two of a pair, each joined to its prompt."""

    def __init__(
        self, table: Table, settings: DataSettings, columns: Sequence[str], are_outputs: bool
    ) -> None:
        self.table = table = with_input_unpacked(table) if are_outputs else table
        self.settings, self.columns, self.chats = settings, columns, ChatReader(table)
        self.finish = table.find("finish")  # which marks a run's own log
        # Another column beside Alpaca's instruction may hold the whole sample, formatted.
        has_prompt = are_outputs or settings.prompt_column is not None or table.find("prompt")
        named = prompt_column(table, settings) if has_prompt else None
        self.question = question_column(table, columns) if are_outputs and not named else None
        self.prompt = named or self.question
        self._is_resumed = settings.is_resumed

    def samples(self, index: int) -> list[Sample]:
        """Read a row's sample, or the two of its pair. They have no reward yet."""
        row, where, columns = self.table.rows[index], self.table.where(index), self.columns
        unpack = unpacked_reply if len(columns) == 2 else unpacked
        cells = [(row.get(column), f"{where}: {column!r}") for column in columns]
        contents = [_content(unpack(cell, name), name) for cell, name in cells]
        shared = _shared(*contents) if len(contents) == 2 else 0
        contents = [_untrained(x, shared) if _is_chat(x) else x for x in contents]
        samples = [self._sample(index, *cell) for cell in zip(columns, contents, strict=True)]
        if not isinstance(samples[0].content, Chat) and not self._is_resumed:
            self.chats.check_plain(index)
        return samples

    def _sample(self, index: int, column: str, content: JsonValue) -> Sample:
        table, settings, completion = self.table, self.settings, None
        row, where = table.rows[index], table.where(index)
        finish = row.get(self.finish or "")
        is_whole = settings.prompt_column is None and column.lower() in WHOLE_COLUMNS
        prompt = None if is_whole or self.prompt == column else self._prompt(index, content)
        if prompt:
            if finish and column == "completion" and logged_turns(row):
                return self._episode(index, prompt, content, finish == "length")
            content, completion = _joined(prompt, content, bool(finish), where)
        elif _is_chat(content):
            content = with_own_system(table, row, column, content)
            content = with_system(content, settings.system_prompt)
        elif content == "":
            raise UsageError(f"{where}: {column!r} is empty. Fill it in, or remove the row.")
        elif settings.chat and not settings.is_stored("chat"):
            raise UsageError(f"{where} has no prompt for --chat to wrap. Give --prompt-column.")
        elif settings.system_prompt and not settings.is_stored("system_prompt"):
            raise UsageError(f"{where} is plain text with no prompt, so it takes no system_prompt.")
        content = self.chats.chat(content, index) if _is_chat(content) else content
        return Sample(content, None, index, finish == "length", completion)

    def _prompt(self, index: int, output: JsonValue) -> str | list[Message] | None:
        """Read the prompt of a row's output; return None if the table has no prompts."""
        row, column, settings = self.table.rows[index], self.prompt, self.settings
        has_own = _is_chat(output) and output[0]["role"] in ("system", "user")
        may_lack = self.question and (has_own or self._is_resumed)
        if column is None or (may_lack and not plain(row.get(column))):
            return None
        where = f"{self.table.where(index)}: {column!r}"
        if _is_chat(output):
            settings = settings.replace(chat=True)
        prompt = read_prompt(self.table, row, column, settings, where)
        if isinstance(prompt, str) or not self.question or column.lower() not in CHAT_COLUMNS:
            return prompt
        # The column may hold a whole chat, whose last reply the output replaces.
        goes_on = has_own and _said(output[0]) not in map(_said, prompt)
        is_answered = len(prompt) > 1 and prompt[-1]["role"] == "assistant"
        return prompt[:-1] if is_answered and not goes_on else prompt

    def _episode(self, index: int, prompt: str | list[Message], last: str, cut_off: bool) -> Sample:
        """Read a logged episode, of which every reply is trained, and nothing else."""
        row = self.table.rows[index]
        turns = logged_turns(row)
        if isinstance(prompt, str):
            return Sample(prompt, None, index, cut_off, turns=turns)
        prompt = _untrained(prompt, len(prompt))
        if is_played(row):
            return Sample(self.chats.chat(prompt, index), None, index, cut_off, turns=turns)
        messages = whole_chat(prompt, turns)
        if cut_off:  # its last reply is trained as it was sampled, with no end
            return Sample(self.chats.chat(messages[:-1], index), None, index, True, last)
        return Sample(self.chats.chat(messages, index), None, index)


def _content(value: JsonValue, where: str) -> JsonValue:
    value = "" if value is None else value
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


def _is_chat(content: JsonValue) -> bool:
    return isinstance(content, list) and isinstance(content[0], dict)


def _joined(
    prompt: str | list[Message], output: JsonValue, was_sampled: bool, where: str
) -> tuple[list[JsonValue], str | None]:
    """Join a prompt and an output; return the sample, and any text that continues it.

    Nothing in the prompt is trained.
    """
    if isinstance(output, str):
        if isinstance(prompt, str):
            return [prompt, output], None
        prompt = _untrained(prompt, len(prompt))
        if was_sampled or prompt[-1]["role"] == "assistant":
            return prompt, output
        return [*prompt, {"role": "assistant", "content": output}], None
    replies, prompt = checked_messages(output, where), list[JsonValue](prompt)
    has_own_system = prompt[0]["role"] == "system" and replies[0]["role"] != "system"
    system = [prompt.pop(0)] if has_own_system else []
    shared = _shared(prompt, replies, keep_last=False)
    opens_chat = replies[0]["role"] in ("system", "user")
    if shared or (opens_chat and all(message["role"] != "assistant" for message in prompt)):
        return [*system, *_untrained(replies, shared)], None  # it repeats the prompt
    return [*system, *_untrained(prompt, len(prompt)), *replies], None


def _shared(first: JsonValue, second: JsonValue, keep_last: bool = True) -> int:
    """Count the leading messages that two chats share. With `keep_last`, never all of either."""
    if not (first and _is_chat(first) and _is_chat(second)):
        return 0
    end = -1 if keep_last else None
    pairs = zip(map(_said, first[:end]), map(_said, second[:end]), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _said(message: Message) -> JsonValue:
    return without_nulls(plain([message.get(key) for key in ("role", "content", "tool_calls")]))


def _untrained(messages: list[Message], count: int) -> list[Message]:
    """Set the weight of the replies among the first `count` messages to 0."""
    first = [x if x["role"] in ("system", "user") else x | {"weight": 0} for x in messages[:count]]
    return first + messages[count:]
