"""Split delimited text into records: which separator it has, and whether its quotes quote."""

import csv
import io
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from afterword.data.readers.header import (
    MOST_TITLE_LINES,
    Record,
    has_only_names,
    has_usual_name,
    is_usual_header,
    is_value,
    title_length,
)
from afterword.errors import UsageError

log = logging.getLogger(__name__)

SEPARATORS = ",\t;|"
_DECLARED = re.compile(r'"?sep=([^\n"])"?[,;\t]*(?=\n)', re.IGNORECASE)  # Excel's first line
_NO_SEPARATOR = "\ud800"  # half of a surrogate pair, which no UTF-8 file holds


class _Split(NamedTuple):
    """The records that one dialect gives, up to any whose quotes are broken."""

    records: list[Record]
    broken_line: int | None

    def table(self, header: bool | None) -> list[Record]:
        """Return the records below any title."""
        has_title = self.records and header is not False
        return self.records[title_length(self.records) if has_title else 0 :]

    def width(self, header: bool | None) -> int:
        """Return the number of fields that every record has, or 0 if they differ."""
        widths = {len(record.cells) for record in self.table(header)}
        return widths.pop() if len(widths) == 1 and self.broken_line is None else 0


def split_records(text: str, path: Path, header: bool | None, usual: str) -> list[Record]:
    """Split text into its non-empty records. `usual` is the separator that its name implies."""
    if declared := _DECLARED.match(text):
        text, separator = text[declared.end() :], declared[1]
    else:
        separator = _separator(text, path, header, usual)
    split = _with_quotes(text, separator, header)
    if (unquoted := _unquoted_if_better(text, separator, header, split)) is not None:
        return unquoted.records
    if split.broken_line is not None:
        raise UsageError(
            f"Line {split.broken_line} of {path} has a quote that does not close at the end of a "
            'field. Put quotes around the whole field, and write a " inside it as "".'
        )
    for record in split.records:
        lines = separator.join(record.cells).split("\n")
        if len(lines) > 1 and {x.count(separator) for x in lines} == {len(record.cells) - 1} != {0}:
            log.warning(
                "%s: the quote on line %d joins %d lines that look like rows into one.",
                *(path, record.line, len(lines)),
            )
            break
    return split.records


def _separator(text: str, path: Path, header: bool | None, usual: str) -> str:
    start = first_records(text, usual)
    if header is not False and start and len(start[0].filled) > 1 and is_usual_header(start[0]):
        return usual  # the common case, which need not split a large file in every way
    present = [x for x in dict.fromkeys(usual + SEPARATORS) if x == usual or x in text]
    splits = {x: _with_quotes(text, x, header) for x in present}
    splits = {x: _unquoted_if_better(text, x, header, y) or y for x, y in splits.items()}
    tops = {x: table[0] for x, split in splits.items() if (table := split.table(header))}
    wide = {x: top for x, top in tops.items() if len(top.cells) > 1}
    if (width := splits[usual].width(header)) and usual in tops:
        # A later line of a table that fits is a row, whatever it looks like when split otherwise.
        later = (x for x in wide if wide[x].line > tops[usual].line)
        for other in [x for x in later if width > 1 or not splits[x].width(header)]:
            del wide[other]
    even = [x for x in wide if splits[x].width(header)]
    if header is not False and (named := [x for x in wide if is_usual_header(wide[x])]):
        return next((x for x in named if x in even), named[0])
    if even:
        if len(even) > 1 and not path.name.lower().removesuffix(".gz").endswith((".tsv", ".txt")):
            log.warning(
                "%s: splitting at %r, though %r fits too. A first line of sep=%s says otherwise.",
                *(path, even[0], even[1], even[1]),
            )
        return even[0]
    if header is not False and (named := [x for x in wide if has_only_names(wide[x])]):
        return named[0]
    if width != 1 and _is_one_column(splits[usual], header):
        return _NO_SEPARATOR
    return usual


def _is_one_column(split: _Split, header: bool | None) -> bool:
    """Check whether the separators are punctuation, as in a list of unquoted sentences."""
    records = split.records
    if not records or all(len(record.cells) > 1 for record in records):
        return False
    if all(cell.startswith(" ") for record in records for cell in record.cells[1:]):
        return True
    first, *rest = split.table(header)
    is_name = header is not False and len(first.cells) == 1 and (header or has_usual_name(first))
    return bool(is_name) and any(len(record.cells) == 1 for record in rest)


def _with_quotes(text: str, separator: str, header: bool | None) -> _Split:
    split = _split(text, separator)
    if header is not False and (table := split.table(header)):
        names = table[0]
        is_spaced = len(names.cells) > 1 and all(x.startswith(" ") for x in names.cells[1:])
        if is_spaced and (header or is_usual_header(names)):  # typed as `prompt, answer`
            split = _split(text, separator, skipinitialspace=True)
    if split.broken_line is not None and '\\"' in text and separator != "\t":
        escaped = _split(text.replace('\\"', '""'), separator)  # as Spark and MySQL write
        return escaped if escaped.width(header) else split
    return split


def _unquoted_if_better(
    text: str, separator: str, header: bool | None, quoted: _Split
) -> _Split | None:
    """Split tabbed text with quoting off, and return that split if it fits better.

    Many programs write tabs with no quoting, so that a cell may start with a stray quote.
    """
    if separator != "\t" or '"' not in text:
        return None
    plain = _split(text, separator, quoting=csv.QUOTE_NONE)
    if plain.width(header) < 2:
        return None
    if not quoted.width(header):
        return plain
    if len(plain.records) == len(quoted.records):
        return None
    # Both readings fit. A column of numbers that runs on inside the quotes shows them to be stray.
    joined = any("\t" in cell and "\n" in cell for x in quoted.records for cell in x.cells)
    columns = zip(*(record.cells for record in plain.table(header)[1:]), strict=True)
    has_numbers = len(plain.records) > 2 and any(all(map(is_value, x)) for x in columns)
    return plain if joined and has_numbers else None


def first_records(text: str, separator: str) -> list[Record]:
    """Split off enough records to hold a title, a header and a row."""
    start = "\n".join(text.split("\n", 4 * MOST_TITLE_LINES)[: 4 * MOST_TITLE_LINES])
    return _split(start, separator).records


def _split(text: str, separator: str, **options: Any) -> _Split:
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, **options)
    records, line = [], 1
    limit = csv.field_size_limit(2**31 - 1)  # the whole process's, so it is put back
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append(Record(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return _Split(records, line)
    finally:
        csv.field_size_limit(limit)
    return _Split(records, None)
