"""Find the line of a table that names its columns, if the file itself shows one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

USUAL_COLUMNS = frozenset(
    {"prompt", "question", "text", "completion", "messages", "chosen", "answer"}
    | {"instruction", "conversations", "query"}
)
MOST_TITLE_LINES = 10

_NAME = re.compile(r"[^\W\d][\w.-]*(?<!\.)( [\w()%]+)?")  # one or two words
_VALUE = re.compile(r"[-+\u2212]?\.?\d[\d.,:/ et+-]*[z%]?|true|false|yes|no", re.IGNORECASE)


class Record(NamedTuple):
    """One parsed line of delimited text, which may be a title, a header or a row."""

    line: int  # where it starts, from 1
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]


def is_value(cell: str) -> bool:
    """Check whether a cell is a number, a date or a truth value."""
    return bool(_VALUE.fullmatch(cell.strip()))


def has_only_names(record: Record) -> bool:
    """Check whether every filled cell could be a column's name."""
    return all(_NAME.fullmatch(cell) and not is_value(cell) for cell in record.filled)


def has_usual_name(record: Record) -> bool:
    """Check whether any cell is a well-known column name, such as `prompt`."""
    return any(cell.lower() in USUAL_COLUMNS for cell in record.filled)


def is_usual_header(record: Record) -> bool:
    """Check whether a record has a well-known column name, and no sentence.

    A usual name beside a sentence may be a label, as in `How are you?,question`.
    """
    return has_usual_name(record) and not any(
        cell[-1] in ".?!" or len(cell.split()) > 4 for cell in record.filled
    )


def title_length(records: Sequence[Record]) -> int:
    """Count the records of a title above the header. A title never has the shape of a row."""
    first = records[0]
    if has_usual_name(first) and len(first.filled) > 1:
        return 0
    for index, record in enumerate(records[1 : MOST_TITLE_LINES + 1], 1):
        widest = max(len(above.filled) for above in records[:index])
        is_wider = len(record.filled) > widest
        if has_usual_name(first):  # "Prompt" may head one column, or be the title of several
            is_header = is_wider and is_usual_header(record) and _heads_table(records[index:])
        elif is_usual_header(record):
            is_header = is_wider or _is_set_apart(records[:index], record)
        else:
            is_header = is_wider and widest == 1 and _heads_table(records[index:])
        if is_header and index + 1 < len(records):
            return index
    return 0


def _heads_table(records: Sequence[Record]) -> bool:
    """Check whether the first record is all names, and the rest have as many fields."""
    return has_only_names(records[0]) and len({len(x.cells) for x in records}) == 1


def _is_set_apart(title: Sequence[Record], header: Record) -> bool:
    """Check whether lines as wide as the header are a title: words, then a gap or `prompt`."""
    if not any(" " in cell for cell in title[0].filled) or not has_only_names(header):
        return False
    last = title[-1]
    has_gap = header.line > last.line + 1 + "".join(last.cells).count("\n")
    return has_gap or (len(title) == 1 and header.filled[0].lower() == "prompt")


def starts_with_header(records: Sequence[Record]) -> bool | None:
    """Decide whether the first record names the columns; None if it could as well be a row."""
    first, *rest = records
    below = [
        [x.cells[place] for x in rest if place < len(x.cells) and x.cells[place].strip()]
        for place in range(len(first.cells))
    ]
    if has_usual_name(first):
        is_label = any(cell in column for cell, column in zip(first.cells, below, strict=True))
        return True if is_usual_header(first) and not is_label else None
    if first.filled == [str(place) for place in range(len(first.filled))]:
        return None  # the names that pandas gives to columns that have none
    above_values = [
        cell
        for cell, column in zip(first.cells, below, strict=True)
        if cell.strip() and all(map(is_value, column)) and (column or not rest)
    ]
    if any(map(is_value, above_values)):
        return False
    return True if rest and above_values and has_only_names(first) else None
