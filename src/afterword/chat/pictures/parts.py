"""Pictures in messages: as the parts that users write, and as marks within normalised text.

A mark lets text be joined, compared and rendered as if it had no picture. It holds a secret of this
process, so no user or model can write one, and marks are taken out of all that is shown to them.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from afterword._support.json_types import JsonObject, JsonValue
from afterword.chat.pictures.picture import Picture, is_image, read_picture

_KINDS = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "source", "file_id")
_OPENING = f"\ufffc{secrets.token_hex(8)}"
_MARK = re.compile(f"{_OPENING}([0-9a-f]{{32}})\ufffc")


def is_picture_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return is_image(part)
    kind = part.get("type")
    return kind in _KINDS if kind else part.get("image") is not None


def source_of(part: JsonValue) -> JsonValue:
    """Return what a picture's part holds; None if it only keeps a place for a column's picture."""
    if not isinstance(part, Mapping):
        return part
    return next((part[key] for key in _SOURCES if part.get(key) is not None), None)


def picture_part(picture: Picture) -> JsonObject:
    return {"type": "image", "image": picture}


def has_picture_parts(messages: object) -> bool:
    """Check whether a value is a list of messages, of which any has a picture."""
    return isinstance(messages, list) and any(
        isinstance(x, dict) and (_lists_pictures(x.get("content")) or _listed(x.get("images")))
        for x in messages
    )


def as_parts(value: object) -> list[JsonValue] | None:
    """Return a picture, or a list that holds one, as a message's parts; None for anything else."""
    parts = list(value) if isinstance(value, list | tuple) else [value]
    return parts if _lists_pictures(parts) else None


def with_pictures_read(
    messages: list[JsonObject], where: str, folder: Path | None = None
) -> list[JsonObject]:
    """Copy messages, with each picture checked, and written as a part that holds a `Picture`."""

    def read(message: JsonObject, name: str) -> JsonObject:
        if not has_picture_parts([message]):
            return message
        content = message.get("content") or []
        parts = [{"type": "image", "image": x} for x in _listed(message.get("images"))]
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
        for place, part in enumerate(parts):
            if is_picture_part(part) and source_of(part) is not None:
                parts[place] = picture_part(read_picture(source_of(part), name, folder))
        return {key: x for key, x in message.items() if key != "images"} | {"content": parts}

    return [read(x, f"{where}: a picture in message {n}") for n, x in enumerate(messages, 1)]


def mark(picture: Picture) -> str:
    return f"{_OPENING}{picture.digest}\ufffc"


def is_marked(text: object) -> bool:
    return isinstance(text, str) and _OPENING in text


def split_at_marks(text: str) -> tuple[list[str], list[Picture]]:
    """Return a text's pictures, and the texts before, between and after them."""
    pieces = _MARK.split(text)
    return pieces[::2], list(map(Picture.known, pieces[1::2]))


def unmarked(text: str) -> str:
    """Write text for a reader, with a word in each picture's place."""
    return _MARK.sub("[picture]", text)


def in_parts(message: JsonObject) -> JsonObject:
    """Turn the marks of a normalised message back into parts."""
    if not is_marked(message.get("content")):
        return message
    texts, pictures = split_at_marks(message["content"])
    parts: list[JsonObject] = []
    for place, text in enumerate(texts):
        parts += [{"type": "text", "text": text}] if text else []
        parts += map(picture_part, pictures[place : place + 1])
    return {key: x for key, x in message.items() if key != "pictures"} | {"content": parts}


def opened(value: JsonValue) -> JsonValue:
    """Copy a value for users' code, with PIL images for its pictures."""
    return _converted(value, cache(Picture.open), lambda x: {"type": "image", "image": x})


def as_data_urls(value: JsonValue) -> JsonValue:
    """Copy a value, with its pictures as OpenAI's protocol writes them."""
    return _converted(
        value, cache(Picture.data_url), lambda x: {"type": "image_url", "image_url": {"url": x}}
    )


def _converted(
    value: JsonValue, convert: Callable[[Picture], object], as_part: Callable[[object], object]
) -> JsonValue:
    if type(value) is list:
        return [_converted(item, convert, as_part) for item in value]
    if type(value) is not dict:
        return convert(value) if isinstance(value, Picture) else value
    if isinstance(value.get("image"), Picture) and value == picture_part(value["image"]):
        return as_part(convert(value["image"]))
    return {key: _converted(item, convert, as_part) for key, item in value.items()}


def _lists_pictures(content: object) -> bool:
    return isinstance(content, list) and any(map(is_picture_part, content))


def _listed(images: object) -> list[object]:
    """Return the pictures that Ollama's protocol keeps beside a message's content."""
    return images if isinstance(images, list) else []
