"""Read rows for online training: a `prompt`, and columns for the reward."""

import json
from dataclasses import dataclass, replace

from afterword._support.cells import checked_text, plain, structured
from afterword._support.json_types import JsonObject, JsonValue
from afterword.chat.messages import Chat, Message, checked_messages, unpacked
from afterword.chat.pictures.parts import in_parts
from afterword.data.chats import ChatReader
from afterword.data.kinds import CHAT_COLUMNS, QUESTION_COLUMNS, required
from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.data import DataSettings


@dataclass
class PromptTable(Table):
    """A table whose every row has a `prompt`, ready for the renderer."""

    contents: list[str | Chat]  # each row's prompt, as the renderer takes it
    reader: ChatReader
    source: Table  # as it was read
    has_prompts: bool = True  # of its own; otherwise each row stands for its prompt

    def digest(self) -> str:
        return self.source.digest()


def with_prompts(table: Table, settings: DataSettings, is_optional: bool = False) -> PromptTable:
    """Give each row a `prompt`, as text or messages. A column of another name stays as well.

    An agent needs no prompts. With `is_optional`, a row that has none stands for its own.
    """
    column = prompt_column(table, settings) or next(filter(None, map(table.find, CHAT_COLUMNS)), "")
    source = table
    is_whole = settings.prompt_column is None and column.lower() in CHAT_COLUMNS
    has_prompts = bool(column)
    if not column and is_optional:
        rows = [row | {"prompt": json.dumps(row, default=str)} for row in table.rows]
        table, column = replace(table, rows=rows), "prompt"
    column = column or required(table, None, "prompt_column", ("prompt",))
    result = PromptTable(table.name, [], [], ChatReader(table), source, has_prompts)
    result.doubt, result.positions = table.doubt, table.positions or table.columns
    result.parts, result.has_pictures = table.parts, table.has_pictures
    for index, row in enumerate(table.rows):
        where = f"{table.where(index)}: {column!r}"
        prompt = read_prompt(table, row, column, settings, where)
        while is_whole and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            prompt = as_prompt(prompt[:-1], settings, f"{where}, without its last reply,")
        others = {name: value for name, value in row.items() if name.lower() != "prompt"}
        content = prompt if isinstance(prompt, str) else result.reader.chat(prompt, index)
        if isinstance(content, str):
            result.reader.check_no_pictures(index)
        elif any("pictures" in message for message in content.messages):
            prompt = list(map(in_parts, content.messages))  # with each picture in its place
        result.rows.append({"prompt": prompt, **others})
        result.contents.append(content)
    return result


def prompt_column(table: Table, settings: DataSettings) -> str | None:
    """Find the prompts' column: the one in the settings, or one with a usual name."""
    if settings.prompt_column is not None:
        return table.require(settings.prompt_column, "prompt_column")
    return table.find("prompt") or table.find("instruction")


def read_prompt(
    table: Table, row: JsonObject, column: str, settings: DataSettings, where: str
) -> str | list[Message]:
    """Read a row's prompt, with the columns that Alpaca and ShareGPT keep beside it."""
    value = unpacked(row.get(column), where)
    is_question = settings.prompt_column is None and column.lower() in QUESTION_COLUMNS
    if (column.lower() == "instruction" or is_question) and isinstance(value, str):
        value = _from_alpaca(table, row, column, settings.chat, where)
    elif isinstance(value, list):
        value = with_own_system(table, row, column, checked_messages(value, where))
    return as_prompt(value, settings, where)


def with_own_system(
    table: Table, row: JsonObject, column: str, messages: list[Message]
) -> list[Message]:
    """Prepend the system message that ShareGPT keeps in the column `system`."""
    is_sharegpt = column.lower() == "conversations"
    return with_system(messages, _cell(table, row, "system") or None) if is_sharegpt else messages


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Prepend a system message, unless the chat has one."""
    if not system or not messages or messages[0]["role"].lower() in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def as_prompt(value: JsonValue, settings: DataSettings, where: str) -> str | list[Message]:
    """Validate a prompt, and apply the settings `chat` and `system_prompt` to it."""
    if value is None or (isinstance(value, str | list) and not value):
        raise UsageError(f"{where} is empty. Fill it in, or remove the row.")
    if isinstance(value, str) and not settings.chat:
        if settings.system_prompt and not settings.is_stored("system_prompt"):
            raise UsageError(f"{where} is plain text, so system_prompt needs --chat.")
        return checked_text(value, where)
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    return with_system(checked_messages(value, where), settings.system_prompt)


def _from_alpaca(
    table: Table, row: JsonObject, column: str, as_chat: bool, where: str
) -> str | list[Message]:
    beside = [name for name in ("input", "context") if name != column.lower()]
    parts = [row[column], *(_cell(table, row, name) for name in beside)]
    query, system = "\n\n".join(filter(None, parts)), _cell(table, row, "system")
    pairs = structured(row.get(table.find("history") or ""), f"{where}: its history") or []
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise UsageError(f"{where}: its history must be a list of [instruction, output] pairs.")
    turns = [*(text for pair in pairs for text in pair), query]
    if not as_chat or not query:
        return query and "\n\n".join(filter(None, [system, *turns]))
    roles = ("user", "assistant")
    messages = [{"role": roles[place % 2], "content": text} for place, text in enumerate(turns)]
    return with_system(messages, system or None)


def _cell(table: Table, row: JsonObject, name: str) -> str:
    value = plain(row.get(table.find(name) or ""))
    if not isinstance(value, str | None):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return value if value and value.strip() else ""
