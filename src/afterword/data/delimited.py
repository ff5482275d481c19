"""CSV and its kin. DuckDB finds the separator, the quoting and the header; cells stay text."""

import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from afterword.errors import UsageError

log = logging.getLogger(__name__)

_USUAL_COLUMNS = {"prompt", "question", "text", "completion", "messages", "chosen"}
_MOST_TITLE_ROWS = 10


def read_delimited(text: str, path: Path, **options: Any) -> list[dict[str, str | None]]:
    names, rows, skipped = _parsed(text, path, {k: x for k, x in options.items() if x is not None})
    if options.get("header") is None and not _is_header(names):
        # A title that is padded to the table's width passes for its header.
        for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
            if _is_header(row):
                skipped += index + (names[0] != "column0")
                names = [cell or f"column{place}" for place, cell in enumerate(row)]
                rows = rows[index + 1 :]
                break
    if len(names) == 1 and re.fullmatch(r"\w+([,;\t]\w+)+", names[0]):
        raise UsageError(
            f"The rows of {path} do not all have the fields of its header, {names[0]!r}. "
            "Put quotes around text that holds the separator or a line break."
        )
    if len(set(names)) < len(names):
        raise UsageError(f"{path} has the column {max(names, key=names.count)!r} twice.")
    if skipped:
        log.warning("%s: left out %d lines above the table.", path, skipped)
    filled = (row for row in rows if any(cell and cell.strip() for cell in row))
    return [dict(zip(names, row, strict=True)) for row in filled]


def _parsed(text: str, path: Path, options: dict[str, Any]) -> tuple[list[str], list[Any], int]:
    import duckdb

    options |= {"comment": "", "sample_size": -1}
    call = f"(?, {', '.join(f'{name} = ?' for name in options)}"
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect() as database:
        # Outside quotes, a line of spaces would count as a row of one field.
        cleaned = re.sub(r'("[^"]*")|^ +$', r"\1", text, flags=re.MULTILINE)
        (copy := Path(scratch, "table.csv")).write_bytes(cleaned.encode())
        arguments = [str(copy), *options.values()]
        try:
            sniffed = database.execute(f"SELECT SkipRows FROM sniff_csv{call})", arguments)
            skipped = sniffed.fetchall()[0][0]
            result = database.execute(f"FROM read_csv{call}, all_varchar = true)", arguments)
            return [column[0] for column in result.description], result.fetchall(), skipped
        except duckdb.Error as error:
            reason = str(error).splitlines()[0].replace(str(copy), str(path))
            raise UsageError(
                f"Cannot read {path} as a table. Check that every row has the same fields, and "
                f"that its quotes are closed. ({reason})"
            ) from None


def _is_header(cells: Any) -> bool:
    return any(cell and cell.strip().lower() in _USUAL_COLUMNS for cell in cells)
