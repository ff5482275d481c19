"""Split delimited text into records, with Python's `csv`, at the separator that fits."""

import csv
import io
import logging
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from afterword.data.readers.header import (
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
SAMPLE_LINES = 100  # by which the separator is chosen
_DECLARED = re.compile(r'"?sep=([^\n"])"?[,;\t]*(?=\n)', re.IGNORECASE)  # Excel's first line
_NO_SEPARATOR = "\ud800"  # half of a surrogate pair, which no UTF-8 file holds


class Split(NamedTuple):
    """The records that one separator gives, up to any whose quotes are broken."""

    title: list[Record]
    table: list[Record]
    broken_line: int | None

    @property
    def width(self) -> int:
        """The number of fields that every record of the table has, or 0 if they differ."""
        widths = {len(record.cells) for record in self.table}
        return widths.pop() if len(widths) == 1 and self.broken_line is None else 0


def split_table(text: str, path: Path, header: bool | None, usual: str) -> Split:
    """Split a file's text. `usual` is the separator that its name implies."""
    declared = _DECLARED.match(text)
    text = text[declared.end() :] if declared else text
    shown = declared[1] if declared else _separator(text, path, header, usual)
    separator = shown or usual
    found = split(text, separator, header)
    if shown is None and _is_one_column(found, header):
        found = split(text, _NO_SEPARATOR, header)
    if found.broken_line is not None:
        raise UsageError(
            f"Line {found.broken_line} of {path} has a quote that does not close at the end of a "
            'field. Put quotes around the whole field, and write a " inside it as "".'
        )
    for record in found.table:
        lines = separator.join(record.cells).split("\n")
        if len(lines) > 1 and {x.count(separator) for x in lines} == {len(record.cells) - 1} != {0}:
            log.warning(
                "%s: the quote on line %d joins %d lines that look like rows into one.",
                *(path, record.line, len(lines)),
            )
            break
    return found


def _separator(text: str, path: Path, header: bool | None, usual: str) -> str | None:
    """Choose the separator that gives the first lines equal widths, or else a line of names."""
    ranks = {}
    for separator in dict.fromkeys(usual + SEPARATORS):
        sample = split(text, separator, header, SAMPLE_LINES)
        if sample.table and len(sample.table[0].cells) > 1:
            top = sample.table[0]
            is_usual = header is not False and is_usual_header(top)
            if sample.width or is_usual or (header is not False and has_only_names(top)):
                ranks[separator] = (not sample.width, top.line, not is_usual)
    best = [separator for separator, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1 and usual == ",":
        log.warning(
            "%s: splitting at %r, though %r fits too. A first line of sep=%s says otherwise.",
            *(path, best[0], best[1], best[1]),
        )
    return best[0] if best else None


def _is_one_column(found: Split, header: bool | None) -> bool:
    """Check whether the separators are punctuation, as in a list of unquoted sentences."""
    if found.width or all(len(record.cells) > 1 for record in found.table):
        return False
    if all(cell.startswith(" ") for record in found.table for cell in record.cells[1:]):
        return True
    first, *rest = found.table
    is_name = header is not False and len(first.cells) == 1 and (header or has_usual_name(first))
    return bool(is_name) and any(len(record.cells) == 1 for record in rest)


def split(text: str, separator: str, header: bool | None, limit: int | None = None) -> Split:
    """Split text, or its first `limit` records, at one separator."""

    def read(has_quotes: bool = True, is_spaced: bool = False) -> Split:
        reader = csv.reader(
            io.StringIO(text),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
            skipinitialspace=is_spaced,
            strict=True,
        )
        records, line, broken_line = [], 1, None
        field_limit = csv.field_size_limit(2**31 - 1)  # the whole process's, so it is put back
        try:
            for cells in islice(reader, limit):
                if any(cell.strip() for cell in cells):
                    records.append(Record(line, cells))
                line = reader.line_num + 1
        except csv.Error:
            broken_line = line
        finally:
            csv.field_size_limit(field_limit)
        title = title_length(records) if records and header is not False else 0
        return Split(records[:title], records[title:], broken_line)

    found = read()
    if found.table and (header or (header is None and is_usual_header(found.table[0]))):
        later_names = found.table[0].cells[1:]
        if later_names and all(name.startswith(" ") for name in later_names):
            found = read(is_spaced=True)  # typed as `prompt, answer`
    if separator == "\t" and '"' in text:
        plain = read(has_quotes=False)
        if _has_stray_quotes(found, plain):
            return plain
    return found


def _has_stray_quotes(quoted: Split, plain: Split) -> bool:
    """Check whether tabbed text was written with no quoting, as many programs write it."""
    if plain.width < 2 or not quoted.width:
        return plain.width > 1
    # Both readings fit. A column of numbers that runs on inside the quotes shows them to be stray.
    is_joined = any("\t" in cell and "\n" in cell for x in quoted.table for cell in x.cells)
    columns = zip(*(record.cells for record in plain.table[1:]), strict=True)
    return is_joined and len(plain.table) > 2 and any(all(map(is_value, x)) for x in columns)
