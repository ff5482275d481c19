"""Read rows from JSON: one value after another, or one document that lists them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from afterword._support.json_types import JsonObject, JsonValue
from afterword.data.readers.header import USUAL_COLUMNS
from afterword.data.readers.rows import MAX_ROW_SIZE
from afterword.errors import UsageError

_VALUE_START = re.compile(r"[^\s\ufeff]")  # joined files keep their byte-order marks


def read_json(text: str, path: Path) -> list[JsonValue]:
    found = list(_values(text, path))
    listed = _listed_rows(found[0][0], path) if len(found) == 1 else None
    if listed is not None:
        return listed
    for _, start, end in found:
        if end - start > MAX_ROW_SIZE:
            raise UsageError(
                f"The row on line {_line(text, start)} of {path} is longer than the limit, "
                f"{MAX_ROW_SIZE} characters. If it holds many rows, save them as an array."
            )
    return [value for value, _, _ in found]


def _listed_rows(document: object, path: Path) -> list[JsonValue] | None:
    """Return the rows that a file's only value lists, or None if that value is itself a row."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        return None
    is_by_column = all(
        isinstance(column, dict) and column and all(map(str.isdecimal, column))
        for column in document.values()
    )
    if is_by_column or {"columns", "data"} <= document.keys() <= {"columns", "index", "data"}:
        raise UsageError(
            f"{path} holds a DataFrame's columns, not its rows. Save it with "
            'to_json(orient="records").'
        )
    if any(key.strip().lower() in USUAL_COLUMNS for key in document):
        return None
    lists = [x for key, x in document.items() if key.lower() in ("data", "rows")]
    if len(lists) != 1 or not isinstance(lists[0], list):
        return None
    # Beside other keys, such as a version, only a list of objects is surely the rows.
    is_rows = len(document) == 1 or (lists[0] and all(isinstance(x, dict) for x in lists[0]))
    return lists[0] if is_rows else None


def _values(text: str, path: Path) -> Iterator[tuple[JsonValue, int, int]]:
    """Yield each JSON value in the text, with where it starts and ends."""
    decoder, end = json.JSONDecoder(object_pairs_hook=_unique_keys), 0
    while match := _VALUE_START.search(text, end):
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"Line {error.lineno} of {path} is not JSON: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            reason = "it nests too deeply" if isinstance(error, RecursionError) else error
            line = _line(text, start)
            raise UsageError(f"Cannot read line {line} of {path}: {reason}.") from None
        yield value, start, end


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _unique_keys(pairs: list[tuple[str, JsonValue]]) -> JsonObject:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has the key {max(keys, key=keys.count)!r} twice")
    return value
