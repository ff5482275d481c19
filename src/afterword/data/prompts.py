"""Rows as online training reads them: a `prompt`, and columns for the reward."""

import json
from typing import Any

from afterword.data.table import Table
from afterword.errors import UsageError
from afterword.settings.shared import DataSettings


def with_prompts(table: Table, settings: DataSettings) -> Table:
    """Each row gains `prompt`: text or chat messages. A column of another name stays as well."""
    wanted = "prompt" if settings.prompt_column is None else settings.prompt_column
    column = table.require(wanted, "prompt_column")
    rows = []
    for index, row in enumerate(table.rows):
        prompt = as_prompt(row.get(column), settings, f"{table.where(index)}: {column!r}")
        others = {name: value for name, value in row.items() if name.lower() != "prompt"}
        rows.append({"prompt": prompt, **others})
    return Table(table.name, rows)


def as_prompt(value: Any, settings: DataSettings, where: str) -> str | list[dict[str, Any]]:
    value = unpacked(value)
    if value is None or (isinstance(value, str | list) and not value):
        raise UsageError(f"{where} is empty. Fill it in, or remove the row.")
    if isinstance(value, str) and not settings.chat:
        if settings.system_prompt is not None:
            raise UsageError(f"{where} is plain text, so system_prompt needs --chat.")
        return checked_text(value, where)
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    messages = checked_messages(value, where)
    if settings.system_prompt is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": settings.system_prompt}, *messages]
    return messages


def checked_messages(value: Any, where: str) -> list[dict[str, Any]]:
    def is_message(item: Any) -> bool:
        return (
            isinstance(item, dict)
            and isinstance(item.get("role"), str)
            and (isinstance(item.get("content"), str | list) or bool(item.get("tool_calls")))
        )

    if not isinstance(value, list) or not all(map(is_message, value)):
        raise UsageError(
            f"{where} must be text, or a list of messages with 'role' and 'content'; "
            f"found {value!r:.60}."
        )
    for message in value:
        checked_text(str(message.get("content")), where)
    return value


def checked_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{where} holds half of a surrogate pair. Remove it.") from None
    return text


def unpacked(value: Any) -> Any:
    """A CSV cell holds chat messages as JSON; as plain text they would train silently wrong."""
    if hasattr(value, "tolist"):  # pandas holds lists as arrays
        return value.tolist()
    if isinstance(value, str) and value.startswith("[") and '"role"' in value[:200]:
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value
