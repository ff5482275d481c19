"""Read a table's pictures, and put those of a column where its chat keeps places for them."""

import copy
import re
from pathlib import Path
from typing import TYPE_CHECKING

from afterword._support.cells import plain, structured
from afterword._support.json_types import JsonValue
from afterword.chat.messages import Message, role_of, unpacked
from afterword.chat.pictures.parts import (
    has_picture_parts,
    is_picture_part,
    picture_part,
    source_of,
    with_pictures_read,
)
from afterword.chat.pictures.picture import Picture, read_picture
from afterword.errors import UsageError

if TYPE_CHECKING:
    from afterword.data.table import Table

COLUMNS = ("image", "images", "image_url")
_TAG = "<image>"  # verl's and LLaVA's, within the text
_MEDIA_FILE = re.compile(
    r"^(data:\w+/|https?://|[\[{].*['\"])|\.(png|jpe?g|gif|webp|bmp|tiff?|heic|avif|svg"
    r"|mp[34]|wav|flac|webm)$",
    re.I,
)


def is_media(cell: JsonValue) -> bool:
    """Check whether a cell holds a picture, audio or video.

    Text that names no such file may be anything, such as a container's image.
    """
    if isinstance(cell, str):
        return bool(_MEDIA_FILE.search(cell.strip()))
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        return len(cell) > 0
    return not isinstance(plain(cell), int | float | None)


def undecoded(rows: JsonValue) -> JsonValue:
    """Have a data set give its pictures as files. Decoded, they would not all fit in memory."""
    if getattr(rows, "format", {}).get("type") == "custom":  # its transform may need them decoded
        return rows
    for name, feature in copy.deepcopy(getattr(rows, "features", None) or {}).items():
        inner = getattr(feature, "feature", feature)
        if type(inner).__name__ == "Image" and inner.decode:
            inner.decode = False
            rows = rows.cast_column(name, feature)
    return rows


def read_pictures(table: "Table", folder: Path) -> None:
    """Check every picture in a table, and make it a `Picture`. Paths start at `folder`."""
    columns = set(filter(None, map(table.find, COLUMNS)))
    for index, row in enumerate(table.rows):
        for name, cell in row.items():
            if name in columns and is_media(cell):
                row[name] = _column(cell, f"{table.where(index)}: {name!r}", folder)
            elif _may_have_pictures(cell):
                where = f"{table.where(index)}: {name!r}"
                messages = plain(unpacked(cell, where))
                if not has_picture_parts(messages) or not all(type(x) is dict for x in messages):
                    continue
                row[name] = with_pictures_read(messages, where, folder)
            else:
                continue
            table.has_pictures = True


def pictures_in(cell: JsonValue) -> list[Picture]:
    """List the pictures of a cell in one of `COLUMNS`, once the table's have been read."""
    return [x for x in (cell if isinstance(cell, list) else [cell]) if isinstance(x, Picture)]


def placed(messages: list[Message], pictures: list[Picture], where: str) -> list[Message]:
    """Put a column's pictures into empty parts, or at <image>, or before the first question."""
    messages = [x | {"content": _parts(x.get("content"))} if _is_read(x) else x for x in messages]
    contents = [x["content"] for x in messages if _is_read(x)]
    if not any(_is_place(part) for content in contents for part in content):
        for content in contents:
            content[:] = [piece for part in content for piece in _split_at_tags(part)]
    places = [(x, n) for x in contents for n, part in enumerate(x) if _is_place(part)]
    if places and len(places) != len(pictures):
        raise UsageError(
            f"{where} has {len(pictures)} pictures, and its messages have places for "
            f"{len(places)}. Give one {_TAG}, or one part of the type 'image', for each."
        )
    for (content, place), picture in zip(places, pictures, strict=False):
        content[place] = picture_part(picture)
    if not places:
        question = next((x for x in messages if role_of(x) == "user"), None)
        if question is None:
            raise UsageError(f"{where} has pictures, and no user's message to show them in.")
        held = [source_of(x) for content in contents for x in content if is_picture_part(x)]
        question["content"][:0] = [picture_part(x) for x in pictures if x not in held]
    return messages


def _column(cell: JsonValue, where: str, folder: Path) -> Picture | list[Picture]:
    if isinstance(cell, str) and cell.lstrip()[:1] in "[{":
        cell = structured(cell, where)
    cell = plain(cell) if getattr(cell, "dtype", None) == "object" else cell
    if isinstance(cell, list | tuple):
        return [read_picture(x, where, folder) for x in cell]
    return read_picture(cell, where, folder)


def _may_have_pictures(cell: JsonValue) -> bool:
    if isinstance(cell, str):  # messages, as a CSV file holds them
        return cell[:1] == "[" and "image" in cell
    if isinstance(cell, list):
        return any(isinstance(x, dict) and not _is_only_text(x) for x in cell)
    return getattr(cell, "dtype", None) == "object"


def _is_only_text(message: Message) -> bool:
    return isinstance(message.get("content"), str) and "images" not in message


def _is_read(message: Message) -> bool:
    """Whether the model reads this message, and did not write it."""
    return role_of(message) != "assistant" and isinstance(message.get("content"), str | list)


def _parts(content: JsonValue) -> list[JsonValue]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _is_place(part: JsonValue) -> bool:
    return is_picture_part(part) and source_of(part) is None


def _split_at_tags(part: JsonValue) -> list[JsonValue]:
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        return [part]
    pieces = filter(None, re.split(f"({_TAG})", part["text"]))
    return [{"type": "image"} if x == _TAG else part | {"text": x} for x in pieces]
