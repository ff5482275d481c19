"""The rows that a file's reader returns, and the repair of their missing values."""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

from afterword._support.json_types import JsonObject, JsonValue
from afterword.data.readers.header import Record

MAX_ROW_SIZE = 2**24  # characters; millions of tokens
_EXACT_FLOATS = 2**53  # past this, a float no longer says which whole number it was


class Rows(NamedTuple):
    """A reader's raw rows, with what it knows of their header and types."""

    values: Iterable[JsonValue]
    doubt: str | None = None  # why the first line, taken as the header, may be a row instead
    is_typed: bool = False  # each column has one type, as in Parquet or a DataFrame
    fault: str | None = None  # why the rows are refused, unless a stored run began with them
    header: Record | None = None  # the line that named the columns


def restore_gaps(rows: list[JsonObject], is_typed: bool) -> None:
    """Make NaN None, and undo pandas' turning a column of whole numbers with a gap into floats."""
    gapped = set()
    for row in rows:
        for name, value in row.items():
            if _is_nan(value) or (is_typed and value is None):
                row[name] = None
                gapped.add(name)
    for name in gapped:
        filled = [row for row in rows if row.get(name) is not None]
        if all(_is_whole(row[name]) for row in filled):
            for row in filled:
                row[name] = int(row[name])


def _is_nan(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")  # its own gaps exist only once it is imported
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_FLOATS
