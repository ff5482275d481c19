"""Read chats from a table's rows, with their tools and chat template arguments."""

import json
import logging
from collections.abc import Iterator, Mapping
from functools import cached_property

from afterword._support.cells import checked_text, plain, structured, without_nulls
from afterword._support.json_types import JsonObject, JsonValue
from afterword.chat.messages import Chat, Message, normalised, tool_name, unpacked
from afterword.chat.pictures.picture import Picture
from afterword.data.pictures import COLUMNS, is_media, pictures_in, placed
from afterword.data.table import Table
from afterword.errors import UsageError

log = logging.getLogger(__name__)

_UNREAD_COLUMNS = ("videos", "video", "audios", "audio")


class ChatReader:
    """A reader of a table's rows as chats. It refuses a table with audio or video."""

    def __init__(self, table: Table) -> None:
        self.table, self._has_warned = table, False
        self._tools, self._arguments = table.find("tools"), table.find("chat_template_kwargs")
        self._pictures = list(filter(None, map(table.find, COLUMNS)))
        for column in filter(None, map(table.find, _UNREAD_COLUMNS)):
            for index, row in enumerate(table.rows):
                if is_media(row.get(column)):
                    raise UsageError(
                        f"{table.where(index)} has {column!r}, which the model would never see: "
                        "it is given only text and pictures. Remove the column, or rename it if it "
                        "is for a reward."
                    )

    def chat(self, messages: list[Message], index: int) -> Chat:
        """Normalise messages into a chat, with the template arguments of row `index`."""
        where = self.table.where(index)
        pictures = self._pictures_of(index)
        messages = placed(messages, pictures, where) if pictures else messages
        is_padded = any(_dict_arguments(messages)) and self._is_padded
        return Chat(normalised(messages, where, is_padded), self.arguments(index), where)

    def arguments(self, index: int) -> JsonObject:
        """Read a row's chat template arguments, with its tools."""
        row, where = self.table.rows[index], self.table.where(index)
        given = structured(row.get(self._arguments or ""), f"{where}: {self._arguments!r}") or {}
        if not isinstance(given, dict):
            raise UsageError(
                f"{where}: {self._arguments!r} must be an object; found {given!r:.40}."
            )
        arguments = {name: value for name, value in given.items() if value is not None}
        tools = tool_schemas(row.get(self._tools or ""), f"{where}: {self._tools!r}")
        if tools is None and not self._has_warned:
            self._has_warned = True
            log.warning("%s: 'tools' holds no JSON schemas, so the model is not shown them.", where)
        return arguments | ({"tools": tools} if tools else {})

    def check_plain(self, index: int) -> None:
        """Refuse a row of plain text that has tools or arguments, which only a template shows."""
        row, where = self.table.rows[index], self.table.where(index)
        self.check_no_pictures(index)
        for column, read in ((self._tools, tool_schemas), (self._arguments, structured)):
            if column and read(row.get(column), f"{where}: {column!r}"):
                raise UsageError(
                    f"{where} is plain text, so the model would never see its {column!r}. Give "
                    "--chat, or rename the column if it is not for the chat template."
                )

    def check_no_pictures(self, index: int) -> None:
        """Refuse a row of plain text that has pictures."""
        if self._pictures_of(index):
            raise UsageError(
                f"{self.table.where(index)} is plain text, so the model would never see its "
                "picture. Give --chat, or rename the column if it is only for a reward."
            )

    def _pictures_of(self, index: int) -> list[Picture]:
        row = self.table.rows[index]
        return [x for column in self._pictures for x in pictures_in(row.get(column))]

    @cached_property
    def _is_padded(self) -> bool:
        """Whether all calls have the same keys, as Arrow leaves them, and each key has a use."""
        cells = (cell for row in self.table.rows for cell in row.values())
        calls = [arguments for cell in cells for arguments in _dict_arguments(cell)]
        used = {key for call in calls for key, value in call.items() if value is not None}
        return len(calls) > 1 and all(call.keys() == used for call in calls)


def tool_schemas(cell: object, where: str) -> list[JsonValue] | None:
    """Read the tools in a cell; None if it holds something else, such as names for a reward."""
    if isinstance(cell, str) and cell.strip()[:1] not in ("", "[", "{"):
        return None
    tools = structured(cell, where) or []
    tools = tools if isinstance(tools, list) else [tools]
    tools = [structured(x, where) if str(x).startswith("{") else x for x in tools]
    if not all(callable(tool) or tool_name(tool) for tool in tools):
        return None
    checked_text(json.dumps(tools, ensure_ascii=False, default=str), where)
    return without_nulls(tools) if _has_padding(tools) else tools


def _has_padding(schema: object) -> bool:
    """Check for Parquet's nulls: a JSON schema has none, but for a default or a constant."""
    if isinstance(schema, dict):
        others = (value for key, value in schema.items() if key not in ("default", "const"))
        return any(value is None or _has_padding(value) for value in others)
    return isinstance(schema, list) and any(map(_has_padding, schema))


def _dict_arguments(cell: JsonValue) -> Iterator[Mapping[str, JsonValue]]:
    """Yield the arguments of each call in a cell of messages, unless they are stored as text."""
    if isinstance(cell, str):
        cell = unpacked(cell, "A cell") if "tool_calls" in cell else ()
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    for message in cell if isinstance(cell, list) else ():
        calls = plain(message.get("tool_calls")) if isinstance(message, dict) else None
        for call in calls if isinstance(calls, list) else ():
            function = (call.get("function") or call) if isinstance(call, dict) else None
            if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
                yield function["arguments"]
