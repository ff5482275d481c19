"""Read CSV and its kin as rows with named columns. Cells stay text; an empty one is None."""

import logging
import re
from collections import Counter
from pathlib import Path

from afterword.data.readers.dialect import split_table
from afterword.data.readers.header import (
    USUAL_COLUMNS,
    Record,
    has_usual_name,
    is_value,
    starts_with_header,
)
from afterword.data.readers.rows import MAX_ROW_SIZE, Rows
from afterword.errors import UsageError

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt):?", re.IGNORECASE)


def read_delimited(text: str, path: Path, header: bool | None, separator: str) -> Rows:
    """Parse delimited text into rows, finding its header and leaving out any title.

    `separator` is the one that the file's name implies; the text may show another.
    """
    title, records, _ = split_table(text, path, header, separator)
    if not records:
        return Rows([])
    first = records[0]
    if title:
        log.warning("%s: left out %d lines above the table.", path, first.line - 1)
        # Padded to the table's width, a title may as well be a row with gaps.
        is_padded = len(title[-1].cells) == len(first.cells)
        if not is_padded or "prompt" in map(str.lower, first.filled):
            header = header or starts_with_header(records) or None
    elif header is None:
        header = starts_with_header(records)
    if header is False:
        names = [_unnamed(place, first) for place in range(len(first.cells))]
    else:
        first, records = _without_empty_columns(first, records[1:])
        names = _names(first, path)
    _check_shape(records, first, path)
    doubt = (
        f"Cannot tell whether line {first.line} of {path}, {', '.join(first.cells)!r:.60}, names "
        "the columns or is a row. Give --header or --no-header."
    )
    return Rows(
        [{name: cell or None for name, cell in zip(names, x.cells, strict=True)} for x in records],
        doubt if header is None else None,
        fault=_total(records, path),
        header=None if header is False else first,
    )


def without_repeated_header(rows: Rows, path: Path) -> Rows:
    """Leave out the header where it comes again, as in files that were joined.

    If it has its names in another order, so have the rows below it, which are put right.
    """
    if rows.header is None:
        return rows
    names = list(map(_as_name, rows.header.cells))
    may_move = has_usual_name(rows.header) and len(set(names)) == len(names)
    kept, order, repeats = [], None, 0
    for row in rows.values:
        cells = [row] if isinstance(row, str) else list(row.values())
        own = [_as_name(cell or "") for cell in cells]
        if own == names or (may_move and sorted(own) == sorted(names)):
            order = None if own == names else [own.index(name) for name in names]
            repeats += 1
        else:
            kept.append(dict(zip(row, (cells[x] for x in order), strict=True)) if order else row)
    if repeats:
        log.info("%s: left out %d repeats of the header.", path, repeats)
    return rows._replace(values=kept)


def _as_name(cell: str) -> str:
    # A joined file keeps its byte-order mark, behind which quotes are not taken as quotes.
    return cell.strip('\ufeff" \t').lower()


def _without_empty_columns(header: Record, records: list[Record]) -> tuple[Record, list[Record]]:
    """Drop empty fields past the last name, unless only some rows have them."""
    width = max(place for place, cell in enumerate(header.cells, 1) if cell.strip())
    widths = {len(x.cells) for x in records}
    is_even = len(widths) == 1 or widths <= {width, len(header.cells)}
    if not is_even or any(cell.strip() for x in records for cell in x.cells[width:]):
        return header, records
    header, *records = (Record(x.line, x.cells[:width]) for x in (header, *records))
    return header, records


def _check_shape(records: list[Record], first: Record, path: Path) -> None:
    for record in records:
        if len(record.cells) != len(first.cells):
            raise UsageError(
                f"The rows of {path} do not all have the fields of line {first.line}: it has "
                f"{len(first.cells)}, and line {record.line}, which starts {record.cells[0]!r:.40},"
                f' has {len(record.cells)}. Put " around text that holds the separator or a line '
                "break, give every row all its fields, and remove any title or note."
            )
        if sum(map(len, record.cells)) > MAX_ROW_SIZE:
            raise UsageError(
                f"Line {record.line} of {path} is longer than the limit, {MAX_ROW_SIZE} characters."
            )


def _names(header: Record, path: Path) -> list[str]:
    names, counts = [], Counter[str]()
    for place, cell in enumerate(header.cells):
        name = wanted = cell.strip() or _unnamed(place, header)
        while name in names:
            if wanted.lower() in USUAL_COLUMNS:
                raise UsageError(f"{path} has the column {wanted!r} twice. Rename one.")
            counts[wanted] += 1
            name = f"{wanted}_{counts[wanted]}"
        if name != wanted:
            log.warning("%s has the column %r twice; the later one is %r.", path, wanted, name)
        names.append(name)
    return names


def _unnamed(place: int, record: Record) -> str:
    return f"column{place:0{len(str(len(record.cells) - 1))}}"


def _total(records: list[Record], path: Path) -> str | None:
    """Describe a last row that looks like a spreadsheet's sums; None if there is none."""
    if len(records) < 3:
        return None
    last = records[-1]
    labels = [cell for cell in last.filled if not is_value(cell) and not cell.startswith("=")]
    if len(labels) != 1 or not _TOTAL.fullmatch(labels[0]):
        return None
    return (
        f"Line {last.line} of {path} looks like a total of the rows above. Remove it; or, if it is "
        "a row like the others, move it up."
    )
